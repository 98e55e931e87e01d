"""A whole step as one CUDA graph. With small images, the optimizer's Python would bound it."""

from qatsync.training.cuda_graphs import audit, device
from qatsync.training.cuda_graphs.call import Call, Forward
from qatsync.training.cuda_graphs.recording import capturing
from qatsync.training.cuda_graphs.refusal import NotReplayable
from qatsync.training.cuda_graphs.snapshot import Snapshot


class CapturedStep:
    """Capturing runs no kernel, so the call that it was made from must still be replayed.

    Args:
        snapshot: From ``CudaGraphs.vouch``, which has found the model fit for replay.
    """

    def __init__(self, step: Forward, call: Call, snapshot: Snapshot) -> None:
        self._snapshot, self._known = snapshot, (call.signature, snapshot.switches())
        self._inputs = [tensor.clone() for tensor in call.tensors]
        self._capturer = device.Capturer(snapshot.device)
        try:
            with capturing(self._capturer) as self._program:
                call.run(step, self._inputs)
        except RuntimeError as error:
            raise NotReplayable(audit.why_capture_failed(error)) from error

    def fits(self, call: Call) -> bool:
        now = call.signature, self._snapshot.switches()
        return now == self._known and self._snapshot.change() is None

    def replay(self, call: Call) -> None:
        for static, tensor in zip(self._inputs, call.tensors, strict=True):
            static.copy_(tensor)
        for part in self._program:
            part()
