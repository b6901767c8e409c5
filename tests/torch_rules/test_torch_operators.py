"""The table of operators against eager PyTorch, with gradients; modules; and what a call must notice."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from compare import note
from compare_torch import check_torch, expressions, function_of, numbered

import indexfuse as ix

UNARY = "abs neg ceil floor trunc round sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh square reciprocal sign frac relu sigmoid erf asin acos atan asinh acosh atanh isnan isinf isfinite signbit logical_not deg2rad"
BINARY = "add sub mul div floor_divide remainder fmod pow maximum minimum fmax fmin atan2 hypot copysign logaddexp eq ne lt le gt ge logical_and logical_xor"
EXPRESSIONS = {
    "pointwise": """
        2 - x; 2 / y; 2 ** x; x ** 2; x ** 0.5; i ** (i - 2); i ** -1; i & 3; 1 << i; ~m; -m; m + m; m - m; m * 2; i / 2; i % -3; i % 0; i[:0] % (i[0] * 0); i // -2
        i[:0] % 0; i[:0] // 0; i[:0].fmod(0); i[:0].remainder(other=0); i // 0; i.fmod(0); i.div(0, rounding_mode="trunc")
        torch.add(x, y, alpha=0.5); torch.add(i, i, alpha=0.5); x.sub(other=y, alpha=n); torch.div(i - 2, 2, rounding_mode="trunc")
        x.clamp(0.3, 0.6); x.clamp(min=y); i.clamp(max=1.5); torch.where(m, x, 0); x.where(m, i); torch.where(m); x.masked_fill(m, n)
        x.masked_fill(i, 1); torch.addcmul(x, x, y, value=2); x.lerp(y, 0.25); F.gelu(x * 9 - 5); F.gelu(x, approximate="tanh"); F.silu(x)
        F.leaky_relu(x - 0.5, 0.2); F.elu(x - 0.5); F.softplus(x * 40 - 9); F.hardtanh(x * 3 - 1); F.relu(x - 0.5, inplace=True)
        x.bfloat16() * 2 + y.bfloat16(); x.detach().half().exp(); x.double() + i; x.to(torch.int32); x.to(i); x.type_as(m); x.to("cpu"); x.float()
        ix.add(x, i, alpha=2); ix.div(i, 2); ix.mul(m, 1.5); torch.ops.aten.mul.Tensor(x, y)""",
    "in place": """
        (x * 1).add_(y).mul_(2); i.add_(0.5); i.add_(n); (x * 1)[0].copy_(y[1]); i.zero_(); i.fill_(n); x.add_(1); x[0].add_(1)
        (x * 1).masked_fill_(m, 0); (x * 1).clamp_(max=0.5); i.add_(x.long()); torch.add(i, 1, out=i); m.logical_not_(); x.detach().sub_(1).sum()
        (x * 1).index_add_(1, i, y, alpha=2); (x * 1).scatter_(1, j, 0.5); i.index_put_((i + 0,), i + 1, accumulate=True)""",
    "creation": """
        torch.zeros(2, n); torch.ones((n,), dtype=torch.int8); torch.full((2,), n); torch.full_like(i, 2.5); x.new_zeros(n, 2); x.new_full((1,), n)
        torch.zeros_like(x, dtype=torch.bool); torch.arange(n); torch.arange(0.5, n, 0.25); torch.arange(3, n); torch.tensor([n, 1.5])
        torch.zeros(x.shape, device=x.device); x.new_tensor([1, 2]); torch.as_tensor(i); x.clone(); x.detach(); x.shape; x.size(-1); x.numel(); len(x)
        x[0, 1].item(); float(y.sum()); int(i[1]); torch.zeros(-1); x.dim(); x.requires_grad; (y > 0).requires_grad""",
    "views": """
        x.view(-1); x.reshape(2, -1); x.view(7, 7); x.t(); x.T; x.mT; x.permute(1, 0); x.transpose(0, 2); x[None].squeeze(); x.squeeze(0); x.unsqueeze(-1)
        x.t().contiguous(); x[None].flatten(1); x.unflatten(1, (2, -1)); x[:1].expand(n, -1); x[0].expand_as(y); x.flip(0, 1); x.roll(n, 1); x.roll(1)
        x.repeat(2, 1, n); x.narrow(1, -3, n); x.narrow(0, 1, 99); x.select(1, -1); x.split(3, 1); x.split([1, 2]); x.chunk(2, 1); x[:2].unbind()
        torch.cat([x, i[None]]); torch.cat([x, y, x], 1); torch.cat([x, i]); torch.stack([x, y], dim=-1); x.repeat_interleave(i, 1); x.repeat_interleave(n)
        F.pad(x, (1, -1, n, 0), value=2); F.pad(x, (2, 1), "reflect"); F.pad(x, (3, -2), "reflect"); x.triu(1); x.tril(); x.movedim(0, 1); x.slice_scatter(y[:, ::2], 1, step=2)""",
    "reductions": """
        x.sum(); x.sum(1, keepdim=True); i.sum(); m.sum(dim=(0, -1)); x.sum(2); x.sum(axis=0, dtype=torch.float64); x.mean(0); i.mean(); y.prod(1); x.half().sum(1)
        x.max(); x.max(1); x.min(dim=0, keepdim=True).indices; torch.max(x, y); y.amax(1); y.amin(); x.argmax(); y.argmin(1); x[:0].amax(0); x[:0].max()
        m.any(); m.all(0); x.cumsum(1); i.cumsum(0); x.var(1); x.std(correction=0); x.norm(dim=1); (y * 0).norm(); torch.linalg.vector_norm(x, 1, 0)
        x.softmax(1); F.log_softmax(x, dim=0); x.logsumexp(1); y.count_nonzero(0); x[0, 0].sum(0)""",
    "selection": """
        x.index_select(1, i); torch.index_select(x, 0, i[0]); x.index_select(1, i.float()); x.gather(1, j); x.gather(0, j[:1, :2] % 2); x.gather(1, i)
        x.scatter(1, j[:, :1], y.detach()); x.scatter_add(1, j, y); x.scatter_add(1, j, i); x.scatter_add(1, j, y[:1]); x.index_add(1, i, y); x.index_add(0, i, y)
        x.index_add(1, j, m); x.index_copy(1, j, m)
        x.scatter_reduce(1, j, y, "amax"); x.scatter_reduce(1, j, y, "mean", include_self=False); x.scatter_reduce(1, j, y, "prod"); j.scatter_reduce(1, j, -j, "mean")
        x.scatter_reduce(1, j, y + 2, "amin", include_self=False); x.index_copy(1, i[:2], y[:, :2]); x.index_fill(1, i - 1, 2); x.index_put((j[:, 0] % 2,), y, accumulate=True)
        x.masked_select(m[0]); x.masked_scatter(m, y); x.masked_scatter(m, y[0, :1]); m.nonzero(); m.nonzero(as_tuple=True); x.take(j - 5); x.take_along_dim(j, 1)
        F.one_hot(i); F.one_hot(j, 4); torch.bincount(i, minlength=n); torch.searchsorted(x[0].detach(), y.detach()); ix.index_select(x, 1, i); x[m] * 2""",
    "ranks and losses": """
        x.topk(2); torch.topk(y, n, 0, largest=False); x.topk(99); y.sort(stable=True); y.argsort(dim=0, descending=True, stable=True); x[0, 0].sort()
        F.cross_entropy(x, j[:, 0]); F.cross_entropy(x, j[:, 1], y[0].detach() + 1, ignore_index=1, reduction="sum"); F.nll_loss(x[None], i[None] % 2, reduction="none")
        F.mse_loss(x, y); F.normalize(x); F.logsigmoid(x * 90 - 45); F.rms_norm(x, x.shape[1:], y[0]); F.relu6(y * 6); torch.linalg.norm(x, dim=1); (x / y.detach()).detach().nan_to_num()""",
    "spellings": """
        torch.gt(other=0.5, input=x); torch.atan2(other=y, input=x); (x * 0).std(1); x.shape[1:].numel(); x[:0].chunk(2); m.any(dim=()); torch.as_tensor([x[0, 0], y[0, 1]])
        torch.max(i[None] + 1, 1, out=(i[:1], j[0, :1]))[0]; x.mm(mat2=y.t()); x.mm(y[0]); x.repeat(2); x.split(split_size=2); x[None, None].squeeze(0, 1); x.cpu(); torch.eye(n)
        x.type(torch.int32); x.nelement(); torch.ops.aten.alias(x); torch.ops.aten.lift_fresh_copy(i); torch.ops.aten.lift_fresh(i); torch.ops.aten.sym_numel(x)
        torch.ops.aten.sym_size(x, 1); torch.ops.aten.tanh_backward(x, y); torch.ops.aten.sigmoid_backward(x, y); torch.ops.aten.threshold_backward(x, y, 0.5)
        x.diff(); torch.addmm(x[:, :1], x, y.t(), beta=2); np.float64(2) * x; torch.bucketize(x, y[0, :1], out_int32=True); F.pad(i, (1, 1), value=i[1])
        torch.zeros(1, 2).bfloat16().index_add(0, torch.zeros(1000, dtype=int), torch.ones(1000, 2).bfloat16())""",
    "layers": """
        F.embedding(j, x.t()); F.embedding(j, x.t(), padding_idx=-1); ix.embedding(x.t(), i, padding_idx=2); F.embedding(j, x[0]); F.embedding_bag(j, x.t())
        F.embedding_bag(j, x.t(), mode="sum", per_sample_weights=y); F.embedding_bag(j, x.t(), mode="mean", padding_idx=0); F.embedding_bag(j[:, :2], x.t(), mode="max")
        F.embedding_bag(i, x.t(), torch.tensor([0, 1, 1, 3]), mode="mean"); F.embedding_bag(i, x.t(), torch.tensor([0, 2, len(i)]), mode="sum", include_last_offset=True)
        F.embedding_bag(i[:3], x.t(), torch.tensor([0, 0, 2]), mode="max"); F.embedding_bag(i, x.t(), torch.tensor([1, 2]))
        x @ y.t(); x[None] @ y.t(); x @ y; x @ i; x.mv(y[0]); torch.einsum("ij,kj->ik", x, y); F.linear(x, y, y[:, 0]); torch.addmm(x[:, :1], x, y.t())
        F.layer_norm(x, x.shape[1:], y[0], y[1]); F.dropout(x, training=False); x[0].outer(i)""",
}


def _arguments(rows, columns):
    x, y = (numbered(rows, columns) + 1) / (rows * columns + 1), numbered(rows, columns) * 5 % 7 / 4
    i = torch.arange(columns) * 3 % 4
    return x.requires_grad_(), y.requires_grad_(), i, (i + torch.arange(rows)[:, None]) % 4, y.detach() > 0.6, 2


EAGER = {"add": torch.add, "mul": torch.mul, "div": torch.div, "index_select": torch.index_select}
EAGER["embedding"] = lambda weight, indices, padding_idx: F.embedding(indices, weight, padding_idx)


def _function(expression, library):
    return eval(f"lambda x, y, i, j, m, n: {expression}", {"np": np, "torch": torch, "F": F, "ix": library})


@pytest.mark.parametrize("kind", EXPRESSIONS)
def test_operators(kind):
    for number, expression in enumerate(expressions(EXPRESSIONS[kind])):
        with note(expression):
            args = _arguments(*((18, 20) if number % 2 or "@" in expression else (3, 4)))
            check_torch(_function(expression, ix), *args, reference=_function(expression, type("Eager", (), EAGER)))


@pytest.mark.parametrize(
    "expression",
    expressions("""x.index_add(-1, i, v); x.index_reduce(0, i, v, "amax"); x.index_copy(0, i, v); x.index_fill(0, i, v)
        x.index_put((i,), v); x.index_put((x.ne(99),), v)"""),
)
def test_values_of_any_rank_are_taken_or_refused_as_in_pytorch(expression):
    jitted = ix.jit(function_of("x, i, v", expression), strict=True)
    for target, count, values in product([(), (3,), (3, 2)], [1, 2], [(), (1,), (1, 1), (2, 2)]):
        with note(f"{target}, {count}, {values}"):
            index = torch.arange(count) * bool(target)
            check_torch(jitted, numbered(*target), index, numbered(*values), gradients=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_pointwise_values_and_dtypes(dtype):
    a, b = torch.tensor([-3, -1, -0.3, 0, 0.4, 1, 2.5, 7, torch.inf]), torch.tensor([[-2], [1], [3]])
    a = (a if dtype.is_floating_point else a[:-1]).to(dtype)
    for names, operands in ((UNARY, [a]), (BINARY, [a, b.to(dtype)])):
        works = [name for name in names.split() if _works(name, *operands)]
        check_torch(lambda names, *args: [getattr(torch, name)(*args) for name in names], works, *operands)
    check_torch(
        lambda a, b: [a * b, a + 2.5, a < b[0, 0], a * b.double()[0, 0], a.to(torch.uint8) + 300], a.clamp(0, 9), b
    )


def _works(name, *operands):
    try:
        return getattr(torch, name)(*operands) is not None
    except RuntimeError:
        return False


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.bag = torch.nn.Embedding(9, 4, padding_idx=0), torch.nn.EmbeddingBag(9, 4)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.LayerNorm(4)
        )
        self.register_buffer("calls", torch.zeros(()))
        self.scale = 2.0

    def forward(self, ids):
        with torch.no_grad():
            self.calls += 1
        return self.layers[-1](self.layers[:-1](self.embedding(ids) * self.scale)) + self.bag(ids)[:, None]


def test_a_module_with_its_parameters():
    torch._dynamo.mutation_guard.install_generation_tagging_init()  # as any torch.compile does
    ours, theirs, ids = Network().eval(), Network().eval(), torch.tensor([[0, 3, 3], [8, 1, 0]])
    theirs.load_state_dict(ours.state_dict())
    jitted = ix.jit(ours)
    for _ in range(2):
        for module, call in ((ours, jitted), (theirs, theirs)):
            loss = call(ids).square().sum()
            module.scale += 1  # after the forward pass, so the backward pass must not see it
            loss.backward()
            torch.optim.SGD(module.parameters(), 0.01).step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert jitted.cache_info().compiles == 1
    with torch.no_grad():
        assert not jitted(ids).requires_grad
    ours.layers[0].register_forward_hook(print)
    with pytest.raises(ix.TraceError, match="hooks"):
        jitted(ids)
    with pytest.raises(ix.TraceError, match=r"(?s)Dropout draws random numbers.*self\.layers"):
        ix.jit(Network())(ids)


def test_an_optimiser_step_without_gradients():
    @torch.no_grad()
    def step(weight, rows, update):
        weight[rows] -= update

    check_torch(step, numbered(4, 2).requires_grad_(), torch.tensor([1, 3]), numbered(2, 2))


def test_a_write_bumps_the_version():
    x, w = numbered(3), torch.ones(3, requires_grad=True)
    loss = (x * w).sum()
    ix.jit(lambda x: x.add_(1))(x[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_settings_and_flags_are_never_stale():
    jitted, x = ix.jit(lambda x, i: x * (i / 2)), numbered(3)
    assert [jitted(x.requires_grad_(flag), torch.arange(3)).requires_grad for flag in (False, True, False)] == [
        False,
        True,
        False,
    ]
    torch.set_default_dtype(torch.float64)
    try:
        assert jitted(x, torch.arange(3)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    for unreadable in (torch._neg_view(x), x.to_sparse(), x.to("meta"), x.cfloat()):
        with pytest.raises(TypeError, match="x is"):
            jitted(unreadable, torch.arange(3))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ix.TraceError, match="Forward-mode"):
        jitted(x, torch.arange(3))


def test_gradcheck():
    def program(x, v, i, scale):
        y = x.clone()
        y[i] = v * scale
        y[y > 0.5] *= x.mean()
        return torch.zeros_like(x).index_add_(0, i, y[i.flip(0)].exp() * v), y[1:, ::2]

    generator = torch.Generator().manual_seed(0)
    x, v = (
        torch.rand(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in [(4, 3), (5, 1)]
    )
    args = (x, v, torch.tensor([2, 0, 2, 3, 2]), 1.5)
    assert torch.autograd.gradcheck(ix.jit(program), args) and torch.autograd.gradgradcheck(ix.jit(program), args)


def test_gradients_through_a_written_argument_and_a_detached_twin():
    def assign(buffer, value):
        buffer[1:] = buffer[:-1].clone() * value

    gradients = []
    for function in (assign, ix.jit(assign)):
        w, value = (numbered(3).add(1).requires_grad_(), torch.tensor(3.0, requires_grad=True))
        function(buffer := w * 2, value)
        gradients.append(torch.autograd.grad(buffer.square().sum(), (w, value)))
    torch.testing.assert_close(*gradients)
    assert torch.autograd.grad(ix.jit(lambda a, b: (a * b).sum())(w.detach(), w), w)[0].tolist() == [1, 2, 3]
    ix.jit(lambda x: x.zero_())(buffer := w * 2)
    assert not torch.autograd.grad(buffer.sum(), w)[0].any()


def test_a_write_without_gradients_leaves_a_tensor_its_place_in_the_graph():
    def straight_through(x, weight):
        rounded = x * 1.3
        with torch.no_grad():
            rounded.copy_(rounded.round())
            weight[0] = 5
        rounded.data.clamp_(max=2)
        return rounded * rounded * weight

    def revived(x):
        state = (x * 2).detach()
        state += x
        return state

    check_torch(straight_through, numbered(4).requires_grad_(), numbered(4).requires_grad_())
    with pytest.raises(ix.TraceError, match="written into a detached tensor"):
        ix.jit(revived)(numbered(4).requires_grad_())


def test_only_what_the_backward_pass_reads_is_saved():
    x, unused, i = numbered(3).requires_grad_(), numbered(3).requires_grad_(), torch.tensor([2, 2, 0])
    h = x * 1
    h += ix.jit(lambda h, y, i: h[i] + y.detach())(h, unused, i)
    h.sum().backward()
    assert x.grad.tolist() == [2, 1, 3] and unused.grad is None
    torch.sgn(ix.mul(x, x)).sum().backward()  # it passes on a zero tensor, which has no memory


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_tracers_do_not_freeze_a_call():
    jitted = ix.jit(lambda x: x * x)
    jitted(numbered(3))
    for trace in (torch.jit.trace, lambda function, x: torch.fx.experimental.proxy_tensor.make_fx(function)(x)):
        with pytest.raises(ix.TraceError, match="cannot see into"):
            trace(lambda x: jitted(x) + 1, numbered(3))


def test_large_calls_work_beside_pytorchs_threads_and_in_a_forked_worker():
    jitted, x = ix.jit(lambda x, i: x[i] * 2), numbered(3000, 300)
    index = torch.arange(3000).flip(0)
    check_torch(jitted, x, index)
    check_torch(jitted, x, index + 1)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: jitted(x, index)[0, 1].item(), timeout=60
    )
    assert list(loader) == [2 * x[-1, 1].item()]
