"""A back end for vLLM's weight-update API that reads a safetensors file, since vLLM's own need a trainer."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory


@dataclass
class Update(base.WeightTransferUpdateInfo):
    path: str


class FileTransfer(base.WeightTransferEngine):
    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = Update

    def receive_weights(self, update_info):
        self.model.load_weights(load_file(update_info.path).items())

    def do_nothing(self, *arguments):
        pass

    init_transfer_engine = start_weight_update = finish_weight_update = shutdown = do_nothing


def install():
    WeightTransferEngineFactory.register_engine("file", FileTransfer)
