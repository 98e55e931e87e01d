"""The warning for layers that escape their quantizers.

Comparing outputs cannot find them, since they do so in the model too.
"""

from collections.abc import Collection, Iterator

from torch import nn

from qatsync.exporters.markers import Marks, WeightMark
from qatsync.ops.sites import WeightSite
from qatsync.runtime.notices import CALL_REFRESH, some
from qatsync.runtime.state import Root, roots


def notes(model: nn.Module, marks: Marks, in_float: Collection[int]) -> Iterator[str]:
    """A layer that the call does not reach, such as a head for training, is not missed.

    Args:
        in_float: The addresses of the tensors that reach a layer of the trace with no marker.
    """
    marked = {(mark.model, mark.name) for mark in marks.items if isinstance(mark, WeightMark)}
    for root in roots(model):
        sites = [site for site in root._qatsync.plan.weights if all(site.shape)]
        absent = [site for site in sites if (id(root), site.name) not in marked]
        is_bypassed = root is model and len(absent) == len(sites) and in_float
        missed = absent if is_bypassed else _feeding(root, absent, in_float)
        if missed and root._qatsync.quantizer is not None:
            yield (
                f"the file has {len(sites) - len(absent)} of the {len(sites)} quantized weights "
                f"that prepare planned, and runs {some([site.name for site in missed])} in float. "
                "The model does too: it reads the weight without calling its module, or a forward "
                f"was replaced and not wrapped. {CALL_REFRESH}"
            )


def _feeding(root: Root, sites: list[WeightSite], in_float: Collection[int]) -> list[WeightSite]:
    parameters = root.named_parameters(remove_duplicate=False)
    names = {name for name, parameter in parameters if parameter.data_ptr() in in_float}
    return [site for site in sites if any(each.parameters & names for each in site.sources)]
