"""A made-up clock, for tests of what depends on time."""


class Clock:
    """It stands still until a test moves it."""

    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds
