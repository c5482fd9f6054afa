"""Why a grammar failed, and whose fault that is."""

from typing import Self

MAX_MESSAGE_CHARS = 400


class BadGrammar(ValueError):
    """The request's own fault."""

    verb = "cannot be enforced"

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(f"{subject} {self.verb}: {problem}"[:MAX_MESSAGE_CHARS])
        self.problem = problem

    def about(self, subject: str) -> Self:
        return type(self)(subject, self.problem)


class DoesNotCompile(BadGrammar):
    verb = "does not compile"


class OverBudget(BadGrammar):
    """Its process was ended by the kernel, or crashed."""


class HelperFailed(RuntimeError):
    """No fault of the request, which may be tried again."""

    def __init__(self) -> None:
        super().__init__("the scheduler's process for the grammar did not answer")
