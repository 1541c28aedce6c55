"""A contract for import-linter: no package reads or names another's private fields."""

import ast
from collections import defaultdict
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def private_names(tree):
    """Yield each private name with its line, and whether it is defined there."""
    texts = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    pieces = {piece for text in texts for piece in text.values}
    for node in set(ast.walk(tree)) - pieces:
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, context):
                if isinstance(context, ast.Store):  # A subclass may read what it inherits.
                    yield name, node.lineno, True
            case ast.Attribute(ast.Call(ast.Name("super"))):
                pass
            case ast.Attribute(attr=name) | ast.Constant(str(name)) | ast.alias(name):
                yield name, node.lineno, False
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name, node.lineno, True


class PrivateFields(Contract):
    """`public` lists the names with an underscore that Chainer's API or a library dictates."""

    public = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        owners, uses = defaultdict(set), []
        for path in [*Path("staticgraph").rglob("*.py"), *Path("kernels").rglob("*.py")]:
            package = path.parts[1]
            for name, line, defines in private_names(ast.parse(path.read_text())):
                if name.startswith("_") and not name.endswith("_") and name not in self.public:
                    owners[name].add(package) if defines else uses.append((path, line, name))
        broken = [
            f"{path}:{line}: {name} is private to {', '.join(sorted(owners[name]))}"
            for path, line, name in uses
            if owners[name] and path.parts[1] not in owners[name]
        ]
        return ContractCheck(kept=not broken, metadata={"broken": broken})

    def render_broken_contract(self, check):
        for line in check.metadata["broken"]:
            output.print_error(line)
