import ast

from tests.harness.ranks import ROOT

# A module may import from its own layer, and from those after it.
LAYERS = [
    "dit",
    "megatron",
    "optim",
    "sharding",
    "ranks",
    "folders",
    "settings",
    "rules",
    "kernels",
]
PACKAGE = ROOT / "megatron_muon"


def imports(path):
    """Yield the dotted names that a file imports, as lists."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_point_one_way():
    edges = {
        (layer, name[1] if name[0] == "megatron_muon" else name[0].capitalize())
        for path in PACKAGE.rglob("*.py")
        if not (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")).startswith("_")
        for name in imports(path)
    }
    assert {source for source, _ in edges} == set(LAYERS)
    for source, target in edges:
        assert target not in LAYERS[: LAYERS.index(source)], (source, target)
    assert {source for source, target in edges if target == "Megatron"} == {"dit", "megatron"}
