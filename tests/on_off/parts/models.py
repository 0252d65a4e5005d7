"""The model, its losses and the ways to compile it."""

import copy

import torch
from torch import nn
from torch.nn import functional

from tests.on_off import journal
from tests.on_off.parts import Parts
from tests.on_off.parts.data import FEATURES
from tests.on_off.parts.options import has_gpu
from tests.on_off.sides import On, no_section

LOSSES = Parts()
"""For several of these, torch takes another way through backward while a dispatch mode is on."""
LOSSES.add("square", lambda output: output.square().mean())
LOSSES.add("prod", lambda output: output.sigmoid().prod(-1).sum())
LOSSES.add("cumprod", lambda output: output.sigmoid().cumprod(-1).mean())
LOSSES.add("svdvals", lambda output: output.mean() * torch.linalg.svdvals(output.detach()).mean())


@LOSSES.adding("attention")
def attention(output):
    heads = output[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).square().mean()


@LOSSES.adding("gradient penalty")
def gradient_penalty(output):
    """It runs the autograd engine inside forward."""
    if not output.requires_grad:
        return output.mean()
    (gradient,) = torch.autograd.grad(output.tanh().sum(), output, create_graph=True)
    return gradient.square().mean()


@LOSSES.adding("a copied teacher on the fused path")
def distillation(output):
    """A hook on any of its modules would turn torch's fused path off, and would travel with the copy."""
    teacher = copy.deepcopy(nn.TransformerEncoderLayer(FEATURES, 2, 8, batch_first=True).eval())
    teacher.linear1.forward = lambda values: journal.called("teacher", "the slow path") or values.new_ones(8)
    with torch.no_grad():
        target = teacher(output.float()[None])[0]
    return (output - target).square().mean()


def masked_cross_entropy(output):
    """The monitor reads what this loss keeps for backward."""
    targets = torch.zeros(output.shape[:-1], dtype=torch.long, device=output.device)
    targets.view(-1)[1:] = -100
    return functional.cross_entropy(output.flatten(0, -2), targets.flatten())


LOSSES.add("cross-entropy that ignores targets", masked_cross_entropy)


@LOSSES.adding("the same under hooks for saved tensors")
def masked_cross_entropy_under_hooks(output):
    def unpack(tensor):
        journal.called("saved tensors", "unpack")
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        return masked_cross_entropy(output)


class Recursive(nn.Module):
    def forward(self, values, depth):
        return self(values, depth - 1).tanh() if depth else values


@LOSSES.adding("a module that calls itself 200 deep")
def deep_recursion(output):
    return Recursive()(output, 200).square().mean()


@LOSSES.adding("a TorchScript part")
def scripted(output):
    part = nn.Linear(FEATURES, 1)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        part = torch.jit.trace(part, torch.ones(1, FEATURES))
    return part(output.float()).square().mean()


@LOSSES.adding("transformed and traced modules", only_if=lambda program: not has_gpu(program))
def transformed(output):
    """The simulated GPU's tensors do not survive vmap."""
    layers = nn.Sequential(nn.Linear(FEATURES, 1), nn.Tanh())
    slopes = torch.func.vmap(torch.func.grad(lambda row: layers(row).sum()))(output.float())
    return slopes.square().mean() + torch.fx.symbolic_trace(layers)(output.float()).mean()


def drop_out(hidden, *, is_training, breaks_graph):
    hidden = hidden.tanh()
    if breaks_graph:
        torch._dynamo.graph_break()
    return functional.dropout(hidden, 0.2, is_training)


timed_drop_out = On.section("dropout")(drop_out)


def untimed_drop_out(*args, **kwargs):
    """Dynamo counts a graph break once for each frame around it, and any decorator adds one."""
    return drop_out(*args, **kwargs)


class Layers(nn.Module):
    """The part of the model that may be compiled. It notes nothing, since that would break the graph."""

    def __init__(self, section, *, breaks_graph):
        super().__init__()
        self.first = nn.Linear(FEATURES, 8)
        self.second = nn.Linear(8, FEATURES)
        self.section = section
        self.is_decorated = section is not no_section
        self.breaks_graph = breaks_graph

    def forward(self, features):
        with self.section("first", clock="device"):
            hidden = self.first(features).tanh()
        with torch.no_grad():
            scale = hidden.abs().mean()
        hidden = hidden / (1 + scale)
        drop = timed_drop_out if self.is_decorated else untimed_drop_out
        return self.second(drop(hidden, is_training=self.training, breaks_graph=self.breaks_graph))


COMPILERS = Parts()
"""The backend for the layers."""
COMPILERS.add("none")
COMPILERS.add("eager", "eager")
# AOTAutograd fails on the simulated GPU, without the monitor too.
COMPILERS.add("aot_eager", "aot_eager", only_if=lambda program: not has_gpu(program))
COMPILERS.add("eager, with a graph break", "eager")


class Net(nn.Module):
    """Takes features, and returns the loss."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.layers = Layers(run.section, breaks_graph="graph break" in run.program.compiler)
        if backend := COMPILERS[run.program.compiler]:
            self.layers.compile(backend=backend)

    def train(self, mode=True):
        journal.called("model", "train", mode)
        return super().train(mode)

    def forward(self, features):
        run = self.run
        journal.called("model", "forward", features, is_grad_enabled=torch.is_grad_enabled())
        run.passing("forward")
        if run.gpu:
            run.gpu.launch(0.0002)
        with run.section("layers"):
            output = self.layers(features.as_subclass(torch.Tensor).to(self.layers.first.weight.dtype))
        run.track(output, "activation")
        if output.requires_grad:
            output.register_hook(lambda gradient: in_backward(run, gradient))
        return LOSSES[run.program.loss](output)


def in_backward(run, gradient):
    journal.note("gradients", journal.digest(gradient))
    run.passing("backward")
