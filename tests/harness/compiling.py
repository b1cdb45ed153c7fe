"""Running `compile=` quickly, and imitating CUDA graphs where there are none."""

import logging

import pytest
import torch

from fsdpfix.compat import compiler, watching
from fsdpfix.compiling import cuda_graphs

from . import simulated
from .oracle import Fsdp2
from .ranks import device

CAN_COMPILE = hasattr(getattr(torch, "compiler", None), "set_stance")
needs_compile = pytest.mark.skipif(not CAN_COMPILE, reason="needs torch 2.6")
if CAN_COMPILE:  # once, so that forked ranks find them loaded
    import torch._dynamo.backends.debugging
    import torch._inductor.compile_fx


class Graphs:
    """In a rank: what was compiled, and the lines about what was not.

    Unless `inductor`, the traced graphs run as they are, which takes a tenth of the time. Off CUDA,
    a graph for "reduce-overhead" then checks what capture needs, and its outputs are overwritten
    when the next step begins, as those in CUDA's pool are.
    """

    def __init__(self, inductor=False):
        self.compiled, self.lines, self.replays = [], [], 0
        self._calls = set()  # the shapes and the weights' addresses of each
        self._pool, self._kept = [], {}
        torch._inductor.config.compile_threads = 1
        real, on_cuda = compiler.backend_for, device().type == "cuda"

        def backend_for(device, graphs):
            def backend(graph, inputs):
                self.compiled.append(graph)
                if graphs:
                    _require_lasting(graph, inputs)
                    make = real(device, graphs) if on_cuda else self._imitated
                    return self._counted(make(graph, inputs))
                if inductor:
                    return real(device, graphs)(graph, inputs)
                return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

            return backend

        compiler.backend_for = backend_for
        if not on_cuda:
            cuda_graphs.are_available = lambda device: True
            torch.compiler.cudagraph_mark_step_begin = self._overwrite
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.lines.append(record.getMessage())
        logging.getLogger("fsdpfix").addHandler(handler)

    def recorded(self):
        """How many forward graphs the calls so far have needed. On CUDA, torch must have them."""
        if device().type == "cuda":
            from torch._inductor import cudagraph_trees

            assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            made = cudagraph_trees.get_manager(device().index).new_graph_id().id
            assert 2 * len(self._calls) <= made <= 10 * len(self._calls), made  # with warm-ups
        return len(self._calls)

    def _overwrite(self):
        while self._pool:
            self._pool.pop().fill_(torch.nan)

    def _imitated(self, graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        def replay(traced, unused):
            def run(args):
                given = {a.untyped_storage()._cdata for a in args if torch.is_tensor(a)}
                simulated.is_started() and simulated.take("sync")
                outputs = traced(*args)
                assert not (simulated.is_started() and simulated.take("sync")), "it waits"
                made = (o for o in outputs if torch.is_tensor(o) and o.is_floating_point())
                self._pool += [o.data for o in made if o.untyped_storage()._cdata not in given]
                return outputs

            run._boxed_call = True
            return run

        return aot_autograd(fw_compiler=replay, bw_compiler=replay)(graph, inputs)

    def _counted(self, compiled):
        def call(*args):
            weights = [each for each in args if isinstance(each, torch.nn.Parameter)]
            assert not any(map(watching.is_marked, weights)), "a weight is copy-on-write"
            self.replays += 1
            shapes = (each.shape for each in args if torch.is_tensor(each))
            self._calls.add((*shapes, *(each.data_ptr() for each in weights)))
            outputs = compiled(*args)
            if device().type != "cuda":  # as torch keeps them for its next replay
                self._kept[id(weights[0])] = outputs
            return outputs

        return call


def _require_lasting(graph, inputs):
    """torch records a new CUDA graph whenever an input that dynamo has marked as static moves."""
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if "_dynamo_static_input_type" in node.meta.get("tensor_dict", ()):
            assert value.grad_fn is None, f"{node.name} is static, and computed in each step"


class Compiled(Fsdp2):
    """`whole` requires that every block is compiled."""

    timeout = 180

    def __init__(self, compile=True, inductor=False, whole=False, **options):
        super().__init__(compile=compile, **options)
        self._inductor, self._whole = inductor, whole

    def shard(self, model, scenario):
        self.graphs = Graphs(self._inductor)
        return super().shard(model, scenario)

    def weights(self, model):
        if self._whole:
            assert self.graphs.compiled and not self.graphs.lines, self.graphs.lines
        return super().weights(model)
