import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:qatsync")]


def test_every_architecture_of_the_sweep(subtests):
    from benchmarks.architectures import ARCHITECTURES, examine  # seconds of imports

    for name, architecture in ARCHITECTURES.items():
        with subtests.test(name):
            _, at_8_bits, at_16_bits = examine(architecture)
            assert 0 < at_16_bits < min(0.02, at_8_bits / 10) + 1e-5  # float32 has its own noise


@pytest.mark.parametrize("target", ["tensorrt", "executorch"])
def test_no_architecture_gets_a_wrong_file(target, subtests):
    from benchmarks.architectures import ARCHITECTURES
    from benchmarks.runtimes import verdict

    for name, architecture in ARCHITECTURES.items():
        with subtests.test(name):
            found = verdict(architecture, target)
            assert found != "failed"
            assert found != "no" or architecture.task != "classification"
