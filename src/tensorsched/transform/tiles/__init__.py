"""Block statements as the loops of a CPU or the threads of a GPU. `transform.programs` runs these passes."""
