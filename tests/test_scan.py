"""What the scan reports and what it leaves alone. In each snippet, `# found` marks the lines to report."""

from textwrap import dedent, indent

import pytest

from vllm_conformance.scan import scan_paths

MODEL = """
import torch.nn as nn
from vllm.model_executor.layers.layernorm import RMSNorm

class Cross(nn.Module):
    def forward(self, x): ...

class Model(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList([Cross(), Plain()])
        self.originals = list(self.layers)
        self.chain = nn.Sequential(Cross(), Plain())
        self.by_name = nn.ModuleDict({"a": Cross()})
        self.norm = RMSNorm(8)
        self.torch_norm = nn.RMSNorm(8)
        self.first = self.layers[0]

    def forward(self, x, i):
"""


def assert_finds_marked_lines(folder, **files):
    marked = []
    for name, source in files.items():
        path = folder / f"{name.replace('_slash_', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(source))
        marked += [(path, n) for n, line in enumerate(source.split("\n"), 1) if line.endswith("# found")]
    result = scan_paths([folder])
    assert result.unreadable == []
    assert [(finding.path, finding.line) for finding in result.findings] == sorted(marked)


def model_with(body):
    return MODEL + indent(dedent(body), " " * 8)


def loop_with(body):
    return model_with("for layer in self.layers:\n" + indent(dedent(body), " " * 4))


@pytest.mark.parametrize(
    "body",
    [
        "if isinstance(layer, Cross): pass  # found",
        "assert not isinstance(layer, (Cross, list))  # found",
        "y = isinstance(layer, Cross | None)  # found",
        "y = isinstance(layer, self.kind)  # found",
        "y = isinstance(layer, PPMissingLayer)  # found",
        "y = isinstance(layer, nn.ModuleList)  # found",
        "y = type(layer) is Cross  # found",
        "y = Cross == layer.__class__  # found",
        "y = type(layer) in {Cross, Plain}  # found",
        "y = issubclass(type(layer), Cross)  # found",
        "y = type(layer).__name__ == 'Cross'  # found",
        "y = 'cross' in layer.__class__.__name__.lower()  # found",
        "y = 'Cross' in str(type(layer))  # found",
        "y = layer._get_name().endswith('Cross')  # found",
        "y = HANDLERS[type(layer)](x)  # found",
        "y = self.handlers.get(type(layer).__name__)  # found",
        "y = getattr(self, f'run_{type(layer).__name__}')(x)  # found",
        "y = type(layer).kind  # found",
        "kind = type(layer)\ny = kind is Cross  # found",
        "match layer:\n    case Cross(): pass  # found\n    case _: pass",
        "match type(layer).__name__:\n    case 'Cross': pass  # found",
        "inner = layer._orig_mod\ny = isinstance(layer, Cross)  # found",
        "if x: layer = layer._orig_mod\ny = isinstance(layer, Cross)  # found",
        "y = isinstance(previous, Cross)  # found\nprevious = layer",
        "def ask(): return isinstance(layer, Cross)  # found",
    ],
)
def test_reports_each_way_of_asking_for_the_class(tmp_path, body):
    assert_finds_marked_lines(tmp_path, model=loop_with(body))


@pytest.mark.parametrize(
    "binding",
    [
        "for n, it in enumerate(self.layers):",
        "for n, (cache, it) in enumerate(zip(x, self.layers)):",
        "for it in itertools.islice(self.layers, 2):",
        "for it in reversed(self.layers[1:]):",
        "for name, it in self.layers.named_children():",
        "for it in [*self.layers, x]:",
        "for it in [each for each in self.layers if x]:",
        "for it in getattr(self, 'layers'):",
        "for it in chain(x, self.layers):",
        "if it := self.layers[i]:",
        "stack = self.layers\nit = cast(Cross, stack[-1])\nif x:",
        "it, other = self.layers[0], x\nif x:",
        "picked = []\npicked.append(self.layers[i])\nfor it in picked:",
    ],
)
def test_follows_a_layer_out_of_its_list(tmp_path, binding):
    assert_finds_marked_lines(tmp_path, model=model_with(f"{binding}\n    isinstance(it, Cross)  # found"))


@pytest.mark.parametrize(
    "body",
    [
        "y = isinstance(layer, nn.Module)",
        "y = isinstance(layer, (Cross, nn.Module))",
        "y = isinstance(layer, (list, tuple))",
        "y = isinstance(layer.mlp, Cross)",
        "y = isinstance(layer(x), Cross)",
        "y = layer.kind == 'Cross'",
        "y = type(layer).__name__ == 'OptimizedModule'",
        "raise ValueError(f'unknown {type(layer).__name__}')",
        "logger.debug('%s', type(layer))",
        "y = isinstance(getattr(layer, '_orig_mod', layer), Cross)",
        "y = type(layer._orig_mod if hasattr(layer, '_orig_mod') else layer) is Cross",
        "y = isinstance(getattr(layer, '_orig_mod', None) or layer, Cross)",
        "y = isinstance(layer, Cross) or isinstance(getattr(layer, '_orig_mod', None), Cross)",
        "if hasattr(layer, '_orig_mod'): layer = layer._orig_mod\ny = isinstance(layer, Cross)",
        "while isinstance(layer, OptimizedModule): layer = layer._orig_mod\ny = isinstance(layer, Cross)",
        "try: layer = layer._orig_mod\nexcept AttributeError: pass\ny = isinstance(layer, Cross)",
        "layer = x\ny = isinstance(layer, Cross)",
        "y = isinstance(layer, Cross)  # vllm-conformance: ignore",
        "y = isinstance(\n    layer, Cross\n)  # vllm-conformance: ignore (never wrapped here)",
    ],
)
def test_is_quiet_where_wrapping_changes_nothing(tmp_path, body):
    assert_finds_marked_lines(tmp_path, model=loop_with(body))


@pytest.mark.parametrize(
    "modules",
    ["self.originals", "self.chain", "self.by_name.values()", "self.modules()", "[self.first]", "x"],
)
def test_is_quiet_on_modules_that_are_not_wrapped(tmp_path, modules):
    body = f"for layer in {modules}:\n    layer(isinstance(layer, Cross))"
    assert_finds_marked_lines(tmp_path, model=model_with(body))


def test_the_comment_silences_one_finding_only(tmp_path):
    body = "isinstance(layer, Cross)  # vllm-conformance: ignore\nisinstance(layer, Plain)  # found"
    assert_finds_marked_lines(tmp_path, model=loop_with(body))


def test_norms_are_wrapped_outside_lists(tmp_path):
    body = """
    isinstance(self.norm, RMSNorm)  # found
    isinstance(self.norm, PPMissingLayer)
    isinstance(self.torch_norm, nn.RMSNorm)
    isinstance(self.inherited_head, ParallelLMHead)  # found
    isinstance(self.layers[i].norm, RMSNorm)
    """
    assert_finds_marked_lines(tmp_path, model=model_with(body))


def test_a_placeholder_cannot_appear_within_the_pipeline_bounds(tmp_path):
    body = """
    for layer in islice(self.layers, self.start_layer, self.end_layer):
        isinstance(layer, PPMissingLayer)
        isinstance(layer, Cross)  # found
    for n in range(self.start_layer, self.end_layer):
        isinstance(self.layers[n], PPMissingLayer)
    for layer in self.layers[: self.end_layer]:
        isinstance(layer, PPMissingLayer)  # found
    """
    assert_finds_marked_lines(tmp_path, model=model_with(body))


def test_only_code_that_runs_after_wrapping_counts(tmp_path):
    source = """
    class Model(nn.Module):
        def __init__(self):
            self.start_layer, self.end_layer, self.stack = make_layers(3, lambda prefix: Cross())
            self.kinds = [isinstance(layer, Cross) for layer in self.stack]
            self.count()
        def count(self):
            return sum(isinstance(layer, Cross) for layer in self.stack)
        def load_weights(self, weights):
            return isinstance(self.stack[0], Cross)
        def forward(self, x):
            return self.run(x, self.last)
        @property
        def last(self):
            return self.stack[-1]
        def run(self, x, layer):
            return isinstance(layer, Cross) or self.run(x, layer)  # found
        def compute_logits(self, x):
            return isinstance(self.stack[0], Cross)  # found
    """
    assert_finds_marked_lines(tmp_path, model=source)


def test_follows_functions_that_receive_the_layer(tmp_path):
    helpers = """
    def unwrap(module):
        if hasattr(module, "_orig_mod"):
            return module._orig_mod
        return module
    def by_keyword(x, *, module):
        isinstance(x, Cross)
        isinstance(unwrap(module), Cross)
        return isinstance(module, Cross)  # found
    def mapped(module):
        return isinstance(module, Cross)  # found
    def each_of(model):
        yield from model.layers
    def unused(layer):
        return isinstance(layer, Cross)
    @singledispatch
    def step(layer): ...
    """
    body = """
    for layer in helpers.each_of(self):
        ask(x, module=layer)
        helpers.step(layer)  # found
    any(map(helpers.mapped, self.layers))
    """
    imports = "from . import helpers\nfrom pkg.helpers import by_keyword as ask\n"
    assert_finds_marked_lines(tmp_path, pkg_slash_helpers=helpers, pkg_slash_model=imports + model_with(body))


def test_follows_inheritance_across_files(tmp_path):
    base = """
    class Base(nn.Module):
        def __init__(self):
            self.tower = build()
        def forward(self, x):
            for each in self.tower:
                self.step(each)
        def step(self, each): ...
        def shared(self, each):
            return type(each) is Cross  # found
    def build():
        modules = nn.ModuleList()
        modules.append(Cross())
        return modules
    """
    child = """
    from base import Base as Upstream
    class Child(Upstream):
        def step(self, each):
            super().shared(each)
            return isinstance(each, Cross)  # found
    """
    assert_finds_marked_lines(tmp_path, base=base, child=child)


def test_wrapping_does_not_descend_into_a_layer(tmp_path):
    source = """
    class Experts(nn.Module):
        def __init__(self):
            self.experts = nn.ModuleList([Dense()])
        def forward(self, x):
            return isinstance(self.experts[0], Dense)
    class Block(nn.Module):
        def __init__(self):
            self.norm = RMSNorm(8)
            self.mlp = Experts()
        def forward(self, x, neighbour):
            isinstance(self.norm, RMSNorm)
            isinstance(self, Block)
            isinstance(neighbour, Block)  # found
    KINDS = {"block": Block}
    class Model(nn.Module):
        def __init__(self, kinds):
            def build(prefix):
                return KINDS[prefix]()
            _, _, self.layers = make_layers(3, build)
        def forward(self, x):
            return self.layers[0](x, self.layers[1])
    """
    assert_finds_marked_lines(tmp_path, model=source)


def test_guesses_at_lists_that_are_built_out_of_sight(tmp_path):
    source = """
    class Override(NotScanned):
        def forward(self, x):
            isinstance(self.model.layers[0], Cross)  # found
            for unit in self.units:
                unit(isinstance(unit, Cross))  # found
            for spec in self.specs:
                isinstance(spec, Sliding)
    def patched_forward(self, x):
        isinstance(self.blocks[0], Cross)  # found
    """
    assert_finds_marked_lines(tmp_path, model=source)


def test_survives_cycles(tmp_path):
    first = """
    from second import Second, missing
    class First(Second):
        def __init__(self):
            self.inner = self.inner
        def forward(self, x):
            missing(self)
            self.again([self.layers])
            isinstance(self.layers[0], Cross)  # found
        def again(self, nest):
            self.again([nest])
    """
    second = "from first import First, missing\nclass Second(First): ..."
    assert_finds_marked_lines(tmp_path, first=first, second=second)
