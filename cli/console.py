"""Where the commands print. Names and tokens are users' text, so nothing is read as markup."""

from rich.console import Console

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
