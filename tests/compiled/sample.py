"""Methods for the translation's tests to compile."""

from sys import _getframe

GREETING = "hello"


def divmod(a, b):
    return "the module's own"


class Box:
    __slots__ = ("left", "right")

    def get(self):
        return self.left

    def put(self, value: int):
        self.left = value

    def swap(self):
        self.left, self.right = self.right, self.left

    def advance(self):
        self = self.left = self.right
        return self

    def add_to(self, owners, more):
        owners.pop().left += more

    def describe(self, first, second=2, *, third=3):
        return first, second, third

    def ask(self, other):
        return other.describe(1), other.describe(1, third=5, second=4)

    def ask_wrongly(self):
        return self.describe(1, first=1)

    def pop_from(self, container):
        return container.pop()

    def real_part(self, number):
        return number.real

    def matcher(self, pattern):
        return pattern.match

    def spread(self, target, rest):
        return target.format("first", *rest)

    def judge(self, value):
        if value and not self.left:
            return "yes"
        return "no"

    def names(self):
        return GREETING, divmod(1, 2), len(GREETING)

    def caller(self):
        return _getframe(1).f_code.co_name

    def spoil(self, /, *args, **kwargs):
        kwargs.clear()
