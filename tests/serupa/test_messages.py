"""A message names each option in the terms of the interface that shows it."""

import ast
import copy
import pickle
import re

import pytest

from harness.programs import PROJECT_ROOT
from serupa.errors import CatalogUnavailableError, InvalidValueError, SerupaError
from serupa.messages import (
    CommandRef,
    Interface,
    Message,
    OptionRef,
    format_message,
    join_messages,
)

PRUNE = OptionRef("prune", True)


@pytest.mark.parametrize(
    ("reference", "python", "cli", "http"),
    [
        (PRUNE, "`prune=True`", "--prune", "`prune`"),
        (OptionRef("key_column"), "`key_column=`", "--key-column", "`key_column`"),
        (OptionRef("name"), "`name=`", "--as", "`name`"),
        (OptionRef("collection"), "`Collection(folder=)`", "--collection", "`collection`"),
        (
            OptionRef("max_megapixels"),
            "`max_megapixels=`",
            "SERUPA_MAX_MEGAPIXELS",
            "`max_megapixels` (SERUPA_MAX_MEGAPIXELS)",
        ),
        (
            CommandRef("set_notation(date_order=)", "notation --date-order"),
            "`set_notation(date_order=)`",
            "`serupa notation --date-order`",
            "`serupa notation`",
        ),
    ],
)
def test_a_reference_is_formatted_for_each_interface(reference, python, cli, http):
    message = Message(t"Use {reference}.")
    assert message == f"Use {python}."
    formatted = [format_message(message, interface) for interface in Interface]
    assert formatted == [f"Use {name}." for name in (python, cli, http)]


def test_a_users_value_that_looks_like_an_option_stays_as_it_is():
    file_name = "`prune=True`.jpg"
    message = Message(t"Skipped {file_name!r} at {0.5:.0%}; pass {PRUNE}.")
    expected = "Skipped '`prune=True`.jpg' at 50%; pass --prune."
    assert format_message(message, Interface.CLI) == expected


def test_nested_and_joined_messages_keep_their_references():
    error = SerupaError(t"pass {PRUNE}")
    joined = join_messages("; ", [Message(t"First, {error}"), "then stop"])
    assert format_message(joined, Interface.CLI) == "First, pass --prune; then stop"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize(
    "error",
    [
        SerupaError(t"Pass {PRUNE}."),
        InvalidValueError("images", t"Pass {PRUNE}."),
        CatalogUnavailableError(t"Pass {PRUNE}.", "is corrupt"),
    ],
)
def test_an_error_keeps_its_references_across_processes(error, clone):
    cloned = clone(error)
    assert (type(cloned), str(cloned), vars(cloned)) == (type(error), str(error), vars(error))
    assert format_message(cloned, Interface.CLI).endswith("Pass --prune.")


def iter_string_literals(path):
    """Yield the file's strings, except docstrings and the arguments of a CommandRef."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    excluded = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "CommandRef":
            excluded.update(node.args)
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in excluded:
            yield node.value


def test_no_message_below_the_interfaces_hard_codes_a_flag_or_a_keyword():
    paths = [path for name in ("indexer", "models") for path in (PROJECT_ROOT / name).rglob("*.py")]
    literals = [literal for path in paths for literal in iter_string_literals(path)]
    assert len(literals) > 1000
    hard_coded = re.compile(r"(?<!ray start )--[a-z]|`serupa |`[\w.]+(=\w*|\(.*\))`")
    # Only Python has make_model, so every interface names it alike.
    literals = [literal.replace("`serupa.make_model()`", "") for literal in literals]
    assert [literal for literal in literals if hard_coded.search(literal)] == []
