"""Every random choice, made from whole numbers so that Hypothesis can shrink it. Zero is the plainest."""


class Dice:
    def __init__(self, below):
        self.below = below  # Gives a number from 0 up to but not including its argument.

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def pick(self, options):
        options = list(options)
        return options[self.below(len(options))]

    def weighted(self, weights):
        return self.pick(option for option, weight in weights.items() for _ in range(weight))

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.below(len(items))) for _ in range(len(items))]
