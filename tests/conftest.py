import pytest

import tensorsched as ts


@pytest.fixture(autouse=True, scope="session")
def empty_cache_and_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TENSORSCHED_TUNING_FILE", str(tmp_path_factory.mktemp("store") / "tuning.sqlite"))
        yield


@pytest.fixture(params=["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request):
    """Builds a schedule for each kind of GPU, checks it if one is here, and gives the device source."""

    def check(s, args, **options):
        if ts.testing.device_enabled(check.target):
            module = ts.testing.check(s, args, check.target, **options)
        else:
            module = ts.build(s, args, check.target)
        source = module.imported_modules[0].get_source()
        return source

    check.target = request.param
    return check
