"""The questions that come before an action that is hard to take back."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.validation import Number
from textual.widgets import Input, Label

from airlock.text import plain


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        yield Vertical(Label(Text(plain(self._question))), Label("y: yes    n: no", classes="keys"))


class AskDollars(ModalScreen[float | None]):
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss(None)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        amount = Input(placeholder="dollars", type="number", validators=Number(minimum=1e-9))
        yield Vertical(
            Label(Text(plain(self._question))), amount, Label("enter: top up    esc: cancel", classes="keys")
        )

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.validation_result and event.validation_result.is_valid:
            self.dismiss(float(event.value))
