"""Rules of the package's layout that import-linter does not know."""

import ast
import re
from pathlib import Path

import pyroflow as pf

SOURCES = {path: ast.parse(path.read_text()) for path in Path(*pf.__path__).rglob("*.py")}
# What torch, Pyro and scikit-learn have their subclasses set and call.
INHERITED = {"_batch_shape", "_extended_shape", "_pyro_name", "_get_traces", "_serialize"}
INHERITED |= {"_differentiable_loss_particle", "_asdict", "_fields", "_replace", "_Unpickler"}


def names_of_our_own():
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_private_names_of_other_libraries_are_in_one_file():
    allowed, found = {*names_of_our_own(), *INHERITED}, set()
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "private.py" else ():
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(each.name for each in node.names)]
            found |= {(path.name, n) for n in names if re.match("_[^_]", n) and n not in allowed}
    assert not found


def test_diagnostics_call_no_private_method_of_an_estimator():
    def nodes(layer):
        trees = (tree for path, tree in SOURCES.items() if path.parent.name == layer)
        return [node for tree in trees for node in ast.walk(tree)]

    methods = {node.name for node in nodes("estimators") if isinstance(node, ast.FunctionDef)}
    used = (node for node in nodes("diagnostics") if isinstance(node, ast.Attribute))
    foreign = {node.attr for node in used if ast.unparse(node.value) != "self"}
    assert not {name for name in methods & foreign if re.match("_[^_]", name)}
