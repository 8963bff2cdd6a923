"""The races of bench/ need a GPU to time anything, but their workloads and checks can be tried without one."""

import compile_time
import layer_workloads
import layers
import peers
import pytest
import torch

import commands

LAYERS = {workload.name: workload for workload in layer_workloads.workloads(tiny=True)}


@pytest.mark.parametrize("name", [name for name, workload in LAYERS.items() if workload.on_cpu])
def test_a_layers_check_passes_eager_and_catches_a_wrong_result(name):
    torch.manual_seed(0)
    workload = LAYERS[name]
    inputs = workload.inputs("cpu")
    eager = layers.as_tuple(layers.contestant("eager", workload).fn(*inputs))
    wrong = (*eager[:-1], eager[-1].flip(-1))
    assert {who for who, _ in layers.faults(workload, inputs, {"eager": eager, "wrong": wrong})} == {"wrong"}


@pytest.mark.parametrize(
    "workload", [w for w in layer_workloads.workloads() if w.family != "sparse"], ids=lambda w: w.name
)
def test_a_layer_draws_its_inputs_at_full_size(workload):
    """The sparse layers are left out, since cuSPARSELt compresses their weights."""
    assert [t.dtype for t in workload.inputs("meta")] == [t.dtype for t in LAYERS[workload.name].inputs("meta")]


@pytest.mark.parametrize("name", peers.ROWS)
def test_peers_get_operands_of_the_workloads_shapes(name):
    workload = peers.ROWS[name]
    (a, b, *_), (m, n, k) = peers.arranged("quack", workload, workload.inputs("meta")), workload.mnk
    assert (a.shape, b.shape[-2:]) == ((m, k), (k, n))


def test_layers_runs_a_workload_in_a_process_of_its_own():
    flags = "--device cpu --tiny --contestants eager --only int8_m16".split()
    assert "int8_m16          right" in commands.run(commands.EPIFUSE[0], layers.__file__, *flags).stdout


def test_compile_time_finds_each_op_of_a_layer():
    fn, inputs = next((fn, inputs) for name, fn, inputs in compile_time.calls() if name == "int8_m1")
    assert len(compile_time.seconds_for_each_op(fn, inputs)) == 2
