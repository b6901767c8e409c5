"""Orders the kernels around the commit point, gives each value a buffer, and puts writes back in place."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from indexfuse.ir import build
from indexfuse.ir.build import axes, loops_of
from indexfuse.ir.dtypes import INDEX, DType
from indexfuse.ir.expr import Expr, Exprs, contains, find
from indexfuse.ir.graph import (
    Blank,
    Graph,
    Input,
    LibraryCall,
    Map,
    MatMul,
    Node,
    Nonzero,
    Order,
    Outcome,
    Program,
    Reduce,
    Remainder,
    Rewrite,
    Scatter,
    Size,
    Sized,
    Sort,
    Staged,
    Table,
    UserLoop,
    Whole,
    Workspace,
)
from indexfuse.ir.kernel import Buffer, Kernel, dense_strides
from indexfuse.ir.operations import Op
from indexfuse.ir.plan import (
    Call,
    Commit,
    Fill,
    If,
    Launch,
    Perform,
    Plan,
    PrefixSum,
    ReadSize,
    Save,
    SetSizes,
    SortRows,
    Step,
)
from indexfuse.ir.polynomial import multiply_all, split_by
from indexfuse.schedule import masks, stages, undoing
from indexfuse.schedule.fusion import Job, Role, fuse
from indexfuse.schedule.lifetimes import with_allocations
from indexfuse.schedule.lineage import Lineage
from indexfuse.schedule.pairing import paired
from indexfuse.schedule.splitting import split_at_branches, split_reduction, stage_operands
from indexfuse.schedule.tuning import Tuning
from indexfuse.schedule.words import with_parts_joined


def plan(graph: Graph, tuning: Tuning, *, separate_checks: bool = False) -> Plan:
    return _Planner(graph, tuning, separate_checks, count()).plan()


class _Planner:
    def __init__(
        self,
        graph: Graph,
        tuning: Tuning,
        separate_checks: bool,
        numbers: Iterator[int],
        stage: stages.Cells | None = None,
    ) -> None:
        """`numbers` are for its buffers. A stage of a loop has no commit point, as the loop comes before that."""
        self._graph, self._tuning, self._separate_checks, self._numbers = graph, tuning, separate_checks, numbers
        self._lineage = lineage = Lineage(graph, commits=stage is None)
        self._block, self._stage = build.const(tuning.mask_block), stage
        jobs = fuse(graph, tuning, lineage, separate_checks=separate_checks)
        self._results = {result.node: result for result in graph.results}
        self._final = {*self._results, *(last for _, last in graph.writes)}  # needed until the call ends
        self._buffers: dict[Node, Buffer] = {node: node.buffer for node in graph.nodes if isinstance(node, Input)}
        self._given = set(self._buffers.values())
        self._logged = set(stage.logged if stage else ())  # arguments of which only what is written is saved
        self._cells: dict[Node, stages.Cells] = {}  # of each Staged loop
        self._steps: list[Step] = []
        self._offsets = {
            job.node: self._new_buffer(INDEX, masks.offsets_shape(build.volume(job.kernel.loops), self._block))
            for job in jobs
            if job.role is Role.COUNT
        }
        self._kernels = {job: self._fused_kernel(job) for job in jobs}

        sizes = [
            expr.value for expr in find((*graph.numbers, *(s for node in self._results for s in node.shape)), Op.SIZE)
        ]
        needed = {(node, Role.COMPUTE) for node in self._final}
        needed.update((job.node, job.role) for job in jobs if job.does_checks or isinstance(job.node, UserLoop))
        jobs = self._closure(jobs, needed | set(map(_size_job, sizes)))
        # Whatever can fail, or gives a size to allocate, comes before the commit point even if it follows a write.
        early = set(self._closure(jobs, {_size_job(job.node) for job in jobs if isinstance(job.node, Sized | Whole)}))
        self._late = [job for job in jobs if job.node in lineage.late and job not in early]
        self._early = [job for job in jobs if job.node not in lineage.late or job in early]
        self._place = {job: place for place, job in enumerate(self._early + self._late)}
        self._last_read = {read.value: self._place[job] for job in self._place for read in self._reads(job)}

    def _fused_kernel(self, job: Job) -> Kernel:
        kernel = with_parts_joined(job.expanded)
        if job.selection:
            position, mask = job.selection
            target = kernel.target
            if isinstance(job.node, Nonzero) and target:  # it stores the very position that is being replaced
                kernel = replace(kernel, target=self._buffer_for(job.node, kernel).load(target.args))
            kernel = masks.predicate(kernel, position, job.expand(mask), self._offsets[position.value], self._block)
        return kernel

    def _reads(self, job: Job) -> list[Expr]:
        return find(self._kernels[job].exprs(), Op.READ)

    def _closure(self, jobs: list[Job], needed: set[tuple[Node, Role]]) -> list[Job]:
        """The jobs that have to run: the checks, those in `needed`, and all that they depend on."""
        kept = []
        for job in reversed(jobs):
            if job.role is Role.CHECK or (job.node, Role.COMPUTE if job.role is Role.START else job.role) in needed:
                kept.append(job)
                kernel = self._kernels[job]
                counted = [kernel.counter.variable] if kernel.counter else []
                exprs = (job.only_if, *kernel.exprs(), *counted, *(job.node.shape if kernel.target else ()))
                needed.update((read.value, Role.COMPUTE) for read in self._reads(job))
                needed.update(_size_job(size.value) for size in find(exprs, Op.SIZE))
        return kept[::-1]

    def plan(self) -> Plan:
        copied = [(argument, last) for argument, last in self._graph.writes if not self._write_in_place(argument)]
        for node in self._graph.nodes:
            if isinstance(node, Table) and (node in self._last_read or node in self._results):
                self._buffers[node] = self._new_buffer(node.dtype, node.shape)
                self._steps.append(Fill(self._buffers[node], node.elements))
        # To save the small target of a scatter costs less than to read its many indices twice.
        scatter, spared = self._checking_scatter()
        saves = undoing.is_worth_saving(self._kernels[scatter]) if scatter else build.FALSE
        for job in self._early:
            self._run_if(build.invert(saves) if job in spared else build.TRUE, job, can_fail=True)
        if scatter:
            self._steps.append(If(saves, [Save(self._buffers[scatter.node])]))
            self._run_if(saves, scatter, can_fail=True)
        if self._graph.writes and not self._stage:
            self._steps.append(Commit())
        for job in self._late:
            self._run_if(build.invert(saves) if job is scatter else build.TRUE, job, can_fail=False)
        for argument, last in copied:
            point = axes(last.shape)
            copy = Kernel(loops_of(point), self._buffers[last].load(point), argument.buffer.load(point))
            self._steps += undoing.saving(copy) if argument.buffer in self._logged and self._stage else []
            self._steps.append(Launch(copy, origins=frozenset([last.number])))
        results = tuple(self._buffers[node] for node in self._results)
        steps = with_allocations(paired(self._steps), results, self._given)
        return Plan(self._graph.guards, steps, results, self._graph.numbers)

    def _checking_scatter(self) -> tuple[Job | None, list[Job]]:
        """The one job after the commit point, if it could run before it, and the checks that it would then spare."""
        jobs = [job for job in self._late if job.role is not Role.START]
        if len(jobs) != 1 or not self._tuning.undoes or self._buffers.get(jobs[0].node) not in self._given:
            return None, []
        checks = [job for job in self._early if job.role is Role.CHECK and job.only_if is build.TRUE]
        spared = [job for job in checks if undoing.repeats(self._kernels[jobs[0]], self._kernels[job])]
        return jobs[0] if spared else None, spared

    def _run_if(self, condition: Expr, job: Job, can_fail: bool) -> None:
        start = len(self._steps)
        self._run(job, can_fail)
        if condition is not build.TRUE:
            self._steps[start:] = [If(condition, self._steps[start:])]

    def _is_dead_after(self, node: Node, place: int) -> bool:
        return node not in self._final and self._last_read.get(node, -1) <= place

    def _write_in_place(self, argument: Input) -> bool:
        """Gives the argument's memory to its later values, unless an earlier one is still needed."""
        chain = self._lineage.chains[argument]
        jobs = [job for job in self._place if job.node in chain and job.role is Role.COMPUTE]
        places = map(self._place.__getitem__, jobs)
        if len(jobs) < len(chain) or not all(map(self._is_dead_after, (argument, *chain), places)):
            return False
        if chain[-1] in self._results or chain[-1] in self._buffers:
            return False  # equal values share a node, but not memory
        if self._stage is None and jobs[0] in self._early:
            if not self._tuning.undoes or (type(chain[0]) is Map and len(chain) == 1):
                return False
            self._logged.add(argument.buffer)
        self._buffers.update(dict.fromkeys(chain, argument.buffer))
        return True

    def _new_buffer(self, dtype: DType, shape: Exprs, order: tuple[int, ...] | None = None) -> Buffer:
        return Buffer(next(self._numbers), dtype, shape, dense_strides(shape, dtype.itemsize, order))

    def _buffer_for(self, node: Node, kernel: Kernel) -> Buffer:
        if node not in self._buffers:
            result = self._results.get(node)
            shape = (node.size,) if isinstance(node, Nonzero) else node.shape
            is_free = self._tuning.any_memory_order and isinstance(node, Map) and not isinstance(node, Workspace)
            order = _memory_order(kernel, shape) if is_free else None
            order = result.order.axes(len(shape)) if result and result.order else order
            buffer = self._new_buffer(node.dtype, shape, order)
            self._buffers[node] = replace(buffer, swapped=bool(result and result.swapped))
        return self._buffers[node]

    def _to_memory(self, expr: Expr, can_fail: bool) -> Expr:
        if expr.op is Op.INDEX and not can_fail:
            return build.clamp(*expr.args)
        if expr.op is not Op.READ or expr.value not in self._buffers:
            return expr
        node, load = expr.value, self._buffers[expr.value].load(expr.args)
        # If another thread changes a mask during the call, a stored coordinate can be left unwritten.
        if isinstance(node, Nonzero):
            return build.clamp(load, multiply_all(node.over))
        return build.clamp(load, node.body.args[1]) if isinstance(node, Map) and node.body.op is Op.INDEX else load

    def _run(self, job: Job, can_fail: bool) -> None:
        node, fused = job.node, self._kernels[job]
        launch = partial(Launch, origins=frozenset([node.number, *[read.value.number for read in job.expansions]]))
        if job.role is Role.START and self._takes_over_base(job):
            return
        if isinstance(node, LibraryCall):
            operands = tuple(self._buffers[argument] for argument in node.arguments)
            self._steps.append(Call(*node.routine, operands, self._buffer_for(node, fused), isinstance(node, MatMul)))
            return
        if isinstance(node, Sort):
            self._steps.append(self._sort(node, fused))
            return
        if isinstance(node, Workspace) and self._prepares(job, node):
            return
        if isinstance(node, Remainder):
            self._buffers[node] = self._cells[node.arguments[0]].buffers[node.cell]
            return
        if isinstance(node, Outcome):
            self._buffers[node] = self._buffers[node.arguments[0]]
            return
        to_memory = build.rewriter(lambda expr: self._to_memory(expr, can_fail))
        if isinstance(node, UserLoop):
            self._steps += self._loop(node, to_memory)
            return
        if isinstance(node, Size) and not contains(fused.value, Op.READ, Op.INDEX, Op.REQUIRE, Op.VAR):
            self._steps.append(SetSizes((node.size,), (fused.value,)))
            return
        kernel = replace(fused, target=None).rewritten(to_memory)
        if fused.target:
            coords = tuple(map(to_memory, fused.target.args))
            kernel = replace(kernel, target=self._buffer_for(node, kernel).load(coords))
        if isinstance(node, Blank):
            self._steps.append(If(build.FALSE, [launch(kernel)]))  # it needs only its memory
            return
        if job.role is Role.COUNT:
            assert isinstance(node, Nonzero)
            offsets = self._offsets[node]
            total = offsets.load((build.subtract(offsets.shape[0], 1),))
            self._steps += [
                launch(masks.count_blocks(kernel, offsets, self._block)),
                PrefixSum(offsets),
                ReadSize(node.size, total),
            ]
            return
        if can_fail and kernel.target and kernel.target.buffer in self._logged:
            self._steps += undoing.saving(kernel)
        splits = isinstance(node, Reduce) and 0 in node.reduced and self._tuning.long_threads
        kernels = (split_reduction if splits else stage_operands)(kernel, self._new_buffer)
        if self._tuning.long_threads:
            kernels = [piece for part in kernels for piece in split_at_branches(part)]
        self._steps += [
            launch(part) if job.only_if is build.TRUE else If(job.only_if, [launch(part, is_rare=True)])
            for part in kernels
        ]
        if isinstance(node, Size):
            self._steps.append(ReadSize(node.size, self._buffers[node].load(())))

    def _prepares(self, job: Job, node: Workspace) -> bool:
        """Gives a loop the memory that it writes. False if a kernel must still fill that."""
        base, own = node.base and self._buffers.get(node.base), self._buffers.get(node)
        if own in self._logged and own and not node.is_sparse:
            self._steps.append(Save(own))
        if own is None and node.base and base and self._can_take(node.base, self._place[job], Order.C):
            self._buffers[node] = own = base
        return self._buffer_for(node, self._kernels[job]) is base or node.is_blank

    def _loop(self, node: UserLoop, to_memory: Rewrite) -> list[Step]:
        sparse = [each for each in node.arguments if isinstance(each, Workspace) and each.is_sparse]
        logged = frozenset(self._logged.intersection(map(self._buffers.__getitem__, sparse)))
        if isinstance(node, Program):
            procedure = node.procedure.rewritten(to_memory)
            return [Perform(replace(procedure, logs=logged, work=None) if logged else procedure)]
        assert isinstance(node, Staged)
        cells = self._cells[node] = stages.Cells([self._buffers[argument] for argument in node.arguments], logged)

        def plan_stage(graph: Graph) -> Plan:
            return _Planner(graph, self._tuning, self._separate_checks, self._numbers, cells).plan()

        return stages.steps_of(node, cells, plan_stage, self._new_buffer)

    def _can_take(self, base: Node, place: int, order: Order | None) -> bool:
        """Whether the job at that place may take over a value's memory, which it needs in this order."""
        buffer = self._buffers.get(base)
        if buffer is None or buffer in self._given or not self._is_dead_after(base, place):
            return False
        return not order or buffer.strides == dense_strides(
            buffer.shape, base.dtype.itemsize, order.axes(len(buffer.shape))
        )

    def _sort(self, node: Sort, kernel: Kernel) -> SortRows:
        keys, size = self._buffers[node.arguments[0]], multiply_all(node.shape)
        if not node.gives_positions:
            self._buffers[node] = keys
        room = (build.add(size, build.quot(size, 8)),)  # as `sort.c` asks; a GPU makes its own
        spare = self._new_buffer(keys.dtype, room) if node.is_stable and self._tuning.long_threads else None
        return SortRows(keys, self._buffer_for(node, kernel) if node.gives_positions else None, spare)

    def _takes_over_base(self, start: Job) -> bool:
        node = start.node
        assert isinstance(node, Scatter)
        if node in self._buffers:
            return True  # it is written in place
        if isinstance(node.base, Blank):
            return True
        result = self._results.get(node)
        # The writes come right after their start.
        if not self._can_take(node.base, self._place[start] + 1, result.order if result else None):
            return False
        self._buffers[node] = self._buffers[node.base]
        return True


def _size_job(node: Node) -> tuple[Node, Role]:
    return node, Role.COUNT if isinstance(node, Nonzero) else Role.COMPUTE


def _memory_order(kernel: Kernel, shape: Exprs) -> tuple[int, ...] | None:
    """If every full-size operand runs fastest along one axis, so does the result. Else it has C order."""
    point = axes(shape)
    loads = [load for load in kernel.loads() if load.variables == set(loops_of(point))]
    for axis, loop in enumerate(point[:-1]):
        if loads and all(_runs_fastest_along(load, loop) for load in loads):
            others = [k for k in range(len(shape)) if k != axis]
            return (*(others if axis else others[::-1]), axis)
    return None


def _runs_fastest_along(load: Expr, loop: Expr) -> bool:
    """Whether the load steps through neighbouring elements along the loop, or an index array picks among them."""
    itemsize, offset = build.const(load.dtype.itemsize), load.value.offset(load.args)
    picks = [index for index in find([offset], Op.INDEX, Op.CLAMP) if index.variables == {loop}]
    return any(split_by(offset, coord)[0] is itemsize for coord in (loop, *picks))
