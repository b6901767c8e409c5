"""What a training step saves and copies, and the parts of a module that stay in Python."""

import copy

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from compare_torch import check_both, check_torch, compiled, numbered
from torch import nn

import indexfuse as ix
from indexfuse.api import torch_backend, torch_regions

CALL_COST = torch_regions.CALL_COST


def leaf(*shape):
    return numbered(*shape).sin().requires_grad_()


def saved_by(function, *args):
    """The number of elements of each tensor that autograd keeps."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        function(*args)
    return sizes


@pytest.fixture
def graphs(monkeypatch):
    """The operators that the back end leaves to PyTorch, and those that it fuses."""
    left, fused, group = [], [], torch_backend.with_regions

    def with_regions(graph, fuse):
        grouped = group(graph, lambda nodes, *rest: fused.extend(str(n.target) for n in nodes) or fuse(nodes, *rest))
        left.extend(str(node.target) for node in grouped.nodes if hasattr(node.target, "_schema"))
        return grouped

    monkeypatch.setattr(torch_backend, "with_regions", with_regions)
    return left, fused


def attend(x, src, dst):
    def scattered(values, reduce):
        index = dst.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        return values.new_zeros(len(x), *values.shape[1:]).scatter_reduce_(0, index, values, reduce, include_self=False)

    h = x.tanh().view(-1, 2, 10)
    scores = h.sum(-1).index_select(0, src)
    weights = (scores - scattered(scores.detach(), "amax")[dst]).exp()
    messages = h.index_select(0, src) * (weights / scattered(weights, "sum")[dst])[..., None]
    return torch.zeros_like(h).scatter_add_(0, dst.view(-1, 1, 1).expand_as(messages), messages).flatten(1).square()


def test_attention_over_edges_keeps_nothing_of_edges_by_features():
    args = leaf(7, 20), torch.arange(60) * 3 % 7, torch.arange(60) % 6
    check_both(attend, *args)
    assert all(max(saved_by(route(attend), *args)) < 60 * 20 for route in (ix.jit, compiled))
    assert "in order for i1 < 2 for i2 < 10:" in str(ix.jit(attend).explain(*args))  # a scatter of rows


def test_the_back_end_gathers_again_from_an_argument_that_has_a_gradient():
    call = compiled(lambda x, i, w: x.new_zeros(x.shape).index_add(0, i, x.index_select(0, i) * w))
    assert max(saved_by(call, leaf(5, 4), torch.arange(50) % 5, leaf(50, 1))) == 50


def test_an_expanded_index_is_checked_unless_it_is_empty():
    jitted = ix.jit(lambda x, i: x.scatter_add(0, i[:, None].expand(-1, x.shape[1]), x))
    assert check_torch(jitted, numbered(2, 3), torch.tensor([0, 2]), errors={RuntimeError: IndexError})
    assert not check_torch(jitted, numbered(2, 0), torch.tensor([0, 2]))


def test_a_second_derivative_passes_through_what_is_saved():
    def program(x, w, i):
        h = torch.zeros_like(x).index_add(0, i, (x @ w)[i.flip(0)].sin())
        return (h * h.logsumexp(1, True)).tanh(), h

    args = (*[(leaf(17, 17).detach().double() / 4).requires_grad_() for _ in range(2)], torch.arange(17) % 5)
    assert torch.autograd.gradgradcheck(ix.jit(program), args, fast_mode=True)


def test_a_result_that_the_gradient_reads_may_be_changed():
    x, i = leaf(4), torch.tensor([0, 0, 3, 1])
    result = ix.jit(lambda x: torch.zeros(4).scatter_reduce(0, i, x, "amax"))(x)
    result.mul_(2).sum().backward()
    assert x.grad.tolist() == [0, 2, 2, 2]


def remember(bank, x, ids):
    scores = (bank[ids.flip(0)] * x).sum(1)
    with torch.no_grad():
        bank[ids] = bank[ids] / 2 + x
    return scores, bank[ids] * x


def test_a_buffer_is_written_in_place_and_the_gradient_sees_its_old_rows(graphs):
    args = numbered(500, 3), leaf(2, 3), torch.tensor([7, 2])
    check_both(remember, *args)
    assert "aten.index_put_.default" in graphs[1] and "aten.copy_.default" not in graphs[0] + graphs[1]
    for route in (ix.jit, compiled):
        assert max(saved_by(route(remember), *args)) <= 6
        bank, twin, call = numbered(500, 3), numbered(500, 3), route(remember)
        losses = [sum(f(b, *args[1:])[1].sum() for _ in range(2)) for f, b in ((call, bank), (remember, twin))]
        torch.testing.assert_close(*[torch.autograd.grad(loss, args[1]) for loss in losses])


def test_a_buffer_may_be_updated_between_the_passes():
    bank, x, ids = numbered(9, 2), leaf(2, 2), torch.tensor([7, 2])
    scores = ix.jit(lambda bank, x: (bank[ids] * x).sum())(bank, x)
    bank[ids] = 0
    assert torch.autograd.grad(scores, x)[0].tolist() == [[14, 15], [4, 5]]


class Queue(nn.Module):
    def __init__(self, read, writes):
        super().__init__()
        self.register_buffer("queue", numbered(6, 2) + 1)
        self.read, self.writes = read, writes

    def forward(self, x):
        result = self.read(self.queue, x)
        if self.writes:
            self.queue[torch.tensor([0, 1])] = 7.0
        return result


READS = [
    lambda queue, x: x @ queue.clone().detach().T,
    lambda queue, x: queue[:3].clone() * x,
    lambda queue, x: queue.view(-1)[:2] * 2 * x,
    lambda queue, x: x @ F.normalize(queue).T,
    lambda queue, x: queue[torch.arange(20) % 2] * x,
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("read", READS)
def test_what_is_computed_from_a_buffer_outlives_its_update(read, writes):
    gradients = []
    for route in (lambda module: module, ix.jit, compiled):
        result = route(module := Queue(read, writes))(x := leaf(2))
        module.queue.data[:] = 0
        gradients.append(torch.autograd.grad(result.sum(), x))
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


def test_a_view_of_a_buffer_is_not_copied_for_the_gradient():
    module, kept = Queue(lambda queue, x: x[None] @ queue.detach().T, False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        ix.jit(module)(leaf(2))
    assert [t.data_ptr() for t in kept if t.numel() == 12] == [module.queue.data_ptr()]


@pytest.mark.parametrize(
    "options", [{"mode": "mean", "padding_idx": 1}, {"mode": "sum", "per_sample_weights": leaf(5)}]
)
def test_the_gradient_of_a_bag_is_one_scatter(options, graphs):
    args = leaf(4, 3), torch.tensor([3, 1, 3, 0, 1]), torch.tensor([0, 0, 3, 4])
    check_both(lambda table, ids, offsets: F.embedding_bag(ids, table, offsets, **options), *args)
    assert "aten.index_add.default" in graphs[1]


def test_one_buffer_is_copied_into_another():
    def program(a, b, x):
        a[1] = 9
        b.copy_(a)
        return x * 2

    check_torch(program, numbered(3), numbered(3) + 5, leaf(2))


def test_an_embedding_scales_its_rows_in_place():
    outcomes = []
    for route in (lambda module: module, ix.jit):
        module = nn.Embedding.from_pretrained(numbered(5, 3), False, 2, max_norm=9.0, scale_grad_by_freq=True)
        (rows := route(module)(torch.tensor([[4, 0, 4, 2]]))).square().sum().backward()
        outcomes.append((rows, module.weight, module.weight.grad))
    torch.testing.assert_close(*outcomes)


def test_a_gradient_that_needs_a_whole_buffer_gets_its_old_elements():
    def program(buffer, place, x):
        result = buffer[place[0] :][:2] * x
        buffer[1], place[0] = 9, 0
        return result

    x = leaf(2)
    ix.jit(program)(buffer := numbered(4), torch.tensor([1]), x).sum().backward()
    assert x.grad.tolist() == [1, 2] and buffer.tolist() == [0, 9, 2, 3]


WRITES = [
    "c[:, i] = v; r = c[:, :2] * 2",
    "c[1][i] = v; c[0, 1:3].index_add_(0, i - 1, v); r = c",
    "c.view(-1, 3)[i] = v; c[1, 0] = v[0]; r = c.sum()",
    "c.data[0, i] = v; r = c * 2",
    "c[0].T[:, i] = v.T; c.permute(1, 2, 0)[i, :, 1] = v; r = c * 2",
    "a, b = c.unbind(0); a[i] = v; b[i - 1] = v; r = c * 2",
    "r = c[0, i] + 1; c[0].scatter_(0, i[:, None], v)",
    "r = c.clone(); c[0, i] = v; r = r + c",
    "r = c.index_fill(1, i, 5); c[0, 1] += r[1, 1]",
    "r = c.index_fill(1, i, 5); s = c.cumsum(0); c.copy_(r); r = s",
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("statements", WRITES)
def test_the_back_end_writes_in_place_where_the_old_elements_are_done_with(statements, graphs):
    exec(f"def write(c, i, v):\n {statements}\n return r", scope := {"__name__": __name__})
    check_both(scope["write"], numbered(2, 4, 3) + 1, torch.tensor([2, 1]), numbered(2, 3))
    copies = {"aten.index_put.default", "aten.index_fill.int_Scalar", "aten.select_scatter.default"}
    assert len(copies.intersection(graphs[0] + graphs[1])) == ("index_fill" in statements)


def test_the_back_end_leaves_what_it_would_not_speed_up(graphs):
    left, fused = graphs
    for function, size in ((lambda x: x * 2 + 1, 10), (lambda x: (x * 2, x + 1), 100_000)):
        compiled(function, CALL_COST)(numbered(size))
    assert len(left) == 4 and not fused
    compiled(lambda x: x * 2 + 1, CALL_COST)(numbered(100_000))
    assert len(left) == 4 and len(fused) == 2


def test_the_back_end_fuses_across_a_mask_in_a_full_graph(graphs):
    def program(x, edges):
        edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(len(x)).expand(2, -1)], 1)
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]].sin())

    x, call = leaf(5, 3), compiled(program, fullgraph=True)
    for edges in (torch.tensor([[0, 1, 4], [2, 1, 0]]), torch.tensor([[0, 1, 4], [0, 1, 4]])):
        outcomes = [(y := f(x, edges), torch.autograd.grad(y.square().sum(), x)) for f in (call, program)]
        torch.testing.assert_close(*outcomes)
    assert {"aten.cat.default", "aten.index_add.default"} <= set(graphs[1]) and "aten.index.Tensor" not in graphs[0]


class Borrowing(nn.Module):
    def __init__(self, clears):
        super().__init__()
        self.scratch, self.clears = None, clears

    def forward(self, x):
        self.scratch = x * 2
        result = self.scratch + 1
        if self.clears:
            self.scratch = None
        return result


def test_an_attribute_may_hold_a_tensor_during_the_call():
    assert ix.jit(module := Borrowing(True))(numbered(2)).tolist() == [1, 3] and module.scratch is None
    with pytest.raises(ix.TraceError, match=r"(?s)changes the attribute.*self.scratch = x \* 2"):
        ix.jit(module := Borrowing(False))(numbered(2))
    assert ix.jit(module, strict=False)(numbered(2)).tolist() == [1, 3] and module.scratch.tolist() == [0, 2]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return -grad


class Around(nn.Module):
    """Something that is not followed, between two runs of indexing."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.table = middle, nn.Parameter(numbered(6, 4).cos())

    def forward(self, ids):
        rows = (self.table[ids] * 2).tanh()
        mixed = self.middle(rows)
        return torch.zeros_like(self.table).index_add(0, ids, mixed.float() * rows)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Halved(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


def hooked(register, hook):
    getattr(module := nn.Linear(4, 4), register)(hook)
    return module


MIDDLES = {
    "forward hook": lambda: hooked("register_forward_hook", lambda module, args, out: out * 3),
    "backward hook": lambda: hooked("register_full_backward_hook", lambda module, grads, _: (grads[0] * 3,)),
    "function": lambda: Reversed.apply,
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(4),
    "attention": lambda: Attention(4, 2),
    "fused attention": lambda: lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "autocast": lambda: Halved(4, 4),
    "parametrization": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "checkpoint": lambda: lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", MIDDLES)
def test_what_cannot_be_followed_runs_between_regions(name):
    model, outcomes = nn.Sequential(nn.Sequential(nn.Sequential(Around(MIDDLES[name]())))), []
    for call in (copy.deepcopy(model), jitted := ix.jit(model, strict=False)):
        torch.manual_seed(0)
        for _ in range(3):
            (result := call(torch.tensor([5, 0, 5, 2, 1]))).square().sum().backward()
        outcomes.append((result, [p.grad for p in call.parameters()], call.state_dict()))
    torch.testing.assert_close(*outcomes, **{"rtol": 2e-2, "atol": 1e-3} if name == "autocast" else {})
    assert "compiled |     return torch.zeros_like" in str(jitted.report())


@pytest.mark.parametrize(
    "write", [torch.relu_, lambda h: h.mul_(3), torch.no_grad()(torch.Tensor.neg_)], ids=["relu", "scale", "unseen"]
)
@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_later_line_may_write_what_a_region_has_read(write, needs_grad):
    def program(x, w):
        h = x.clone()
        print(end="")
        y = torch.where(h > 0, (h + w) * (w - 1), w)
        print(end="")
        write(h)
        return y + h

    jitted = ix.jit(program, strict=False)
    for _ in range(2):
        assert not check_torch(jitted, numbered(40).sin().requires_grad_(needs_grad), leaf(40))
    assert "compiled |     y = " in str(jitted.report())


def recurrence(x, i):
    out = torch.zeros_like(x)
    for k in range(1, len(x)):
        h = (out[k - 1] + x[k]).tanh() * 2 + 1
        print(end="")
        out[k] = h
    return out


def gate(x, i):
    h = x * 1
    print(end="")
    y = (h[:, :20] + 1).sigmoid() * (h[:, 20:] + 1).tanh()
    print(end="")
    return y.sum() + h.relu_().sum()


def gather_then_write(x, i):
    h = x * 1
    print(end="")
    y = (h[i] * 2 + 1).tanh() * 2
    print(end="")
    return y.sum() + h.mul_(3).sum()


def write_through_numpy(x, i):
    h = x * 1
    print(end="")
    y = (h[0] * 2 + 1).tanh() * 2
    print(end="")
    h.detach().numpy()[:] = 0
    return y


@pytest.mark.parametrize("program", [recurrence, gate, gather_then_write, write_through_numpy])
@pytest.mark.parametrize("sizes", [[(6, 3), (300, 3), (300, 400)], [(300, 400), (300, 3)]])
def test_a_later_line_may_write_what_a_region_has_read_a_part_of(program, sizes):
    jitted = ix.jit(program, strict=False)
    for rows, count in sizes:
        x = numbered(rows, 40).double().sin().requires_grad_()
        assert not check_torch(jitted, x, torch.arange(count) % rows)


def saved_bytes(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()) or t, lambda t: t):
        function(*args)
    return sum({storage.data_ptr(): storage.nbytes() for storage in saved}.values())


def write_a_row(out, x, w, t):
    out[t] = (out[t - 1] + x[t] * w).tanh()


def writes_rows(x, w, step=write_a_row):
    out = torch.zeros_like(x)
    for t in range(1, len(x)):
        step(out, x, w, t)
    return out


def reads_rows_of_a_view(x, w):
    h = w
    for t in range(len(x)):
        print(end="")
        h = (x.reshape(-1, 8, 8).transpose(1, 2)[t].flatten() * w + h).tanh()
        x[t] = 0
    return h


def reads_a_nan(x, w):
    h, x[0, 0] = w, torch.nan
    for _ in range(20):
        print(end="")
        h = ((x * h).sum(0) * w).tanh()
    return h


@pytest.mark.filterwarnings("ignore::indexfuse.NotCompiledWarning")
@pytest.mark.parametrize("program", [writes_rows, reads_rows_of_a_view, reads_a_nan, None])
def test_the_passes_of_a_loop_do_not_each_save_a_whole_tensor(program):
    x, w = numbered(400, 64).sin(), leaf(64)
    if program:
        ours = saved_bytes(ix.jit(program, strict=False), x.clone(), w)
    else:
        ours = saved_bytes(writes_rows, x.clone(), w, ix.jit(write_a_row, strict=False))
    assert 0 < ours < 8 * x.nbytes


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_loop_of_regions_copies_no_parameter_and_an_unchanged_tensor_once(needs_grad):
    def program(x, w):
        h = w
        for _ in range(6):
            print(end="")
            h = ((x * h).sum(0) * w).tanh() * 2 + 1
        return h

    x, w, saved = numbered(6, 40).requires_grad_(needs_grad).sin(), leaf(40), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        (jitted := ix.jit(program, strict=False))(x, w)
    assert "compiled |         h = " in str(jitted.report())
    assert len({t.data_ptr() for t in saved if t.shape == x.shape}) == 1
    assert sum(t is w for t in saved) >= 6


@pytest.mark.parametrize(
    "write",
    [lambda x, w: x.add_(1), lambda x, w: x.data.add_(1), lambda x, w: x.add_(w - w.detach())],
    ids=["seen", "unseen", "equal"],
)
def test_regions_share_no_copy_of_a_tensor_that_has_changed(write):
    def program(x, w):
        x, h = x.clone(), w
        for _ in range(4):
            print(end="")
            h = (x + h).sin() * 2 + 1
            print(end="")
            write(x, w)
        return h

    assert not check_torch(jitted := ix.jit(program, strict=False), numbered(40).sin(), leaf(40))
    assert "compiled |         h = " in str(jitted.report())


@pytest.mark.parametrize(
    "program",
    [
        lambda x, m: x.floor()[m],
        lambda x, m: (x.sign().masked_select(m), x * 2),
        lambda x, m: x.round().repeat_interleave(m + 1),
        lambda x, m: x.ceil()[x > 0],
    ],
    ids=["mask", "beside another", "repeat", "own mask"],
)
def test_a_result_with_a_gradient_of_zero_may_have_a_size_from_contents(program):
    assert not check_torch(ix.jit(program, strict=True), leaf(9), torch.arange(9) % 3 == 0)
