"""The adapters that are on the device: exactly those of the last job."""

from collections import defaultdict

import torch
from PIL import Image
from torch import Tensor

from hydit.adapters import lora
from hydit.adapters.controlnet import read_controlnet
from hydit.adapters.ip_adapter import embed_reference, read_ip_adapter
from hydit.adapters.reader import AdapterReader, Wanted
from hydit.errors import InputError
from hydit.files import Stamp
from hydit.model.dit import ControlNet, DiT, Network
from hydit.model.layers import Weights
from hydit.request import Job
from hydit.resident import Resident
from hydit.text import TextEncoders
from hydit.weights.checkpoint import Checkpoint


class ActiveAdapters:
    def __init__(self, reader: AdapterReader, resident: Resident, encoders: TextEncoders, low_vram: bool) -> None:
        self.reader, self._resident, self._encoders, self._low_vram = reader, resident, encoders, low_vram
        self.dit = resident.dit
        """The same object for as long as only LoRAs change, so that its graphs stay."""
        self._merged: tuple[object, ...] | None = None
        self._attached = Wanted()
        self._reference: tuple[Stamp, Image.Image, Tensor] | None = None

    def use(self, job: Job) -> None:
        wanted, base = self.reader.find(job), self._resident.dit
        if self._merged != (merging := (wanted.loras, wanted.ip_adapter)):
            self._merged = None
            self.merge(wanted, self._resident, self._encoders)
            self._merged = merging
        if self._attached != (attaching := wanted._replace(loras=())):
            controlnet = ip_adapter = None
            if wanted.controlnet:
                controlnet = ControlNet(base.arch, self._load(read_controlnet(wanted.controlnet.path, base.arch)))
            if wanted.ip_adapter:
                ip_adapter = Network(base.arch, self._load(read_ip_adapter(wanted.ip_adapter.path, base.arch).added))
            self.dit, self._attached = DiT(base.arch, base.weights, controlnet, ip_adapter), attaching

    def merge(self, wanted: Wanted, resident: Resident, encoders: TextEncoders | None = None) -> None:
        updates: dict[str, dict[str, list[lora.Update]]] = defaultdict(lambda: defaultdict(list))
        for file, strength in wanted.loras:
            for update in self.reader.lora(file.path):
                updates[update.target.model][update.target.weight].append(
                    update._replace(scale=update.scale * strength)
                )
        replaced = read_ip_adapter(wanted.ip_adapter.path, resident.dit.arch).replaced if wanted.ip_adapter else {}
        resident.change(replaced, updates[lora.DIT])
        if encoders:
            encoders.change(updates[lora.BERT], updates[lora.T5])

    def reference(self, image: Image.Image) -> Tensor:
        """The embedding of a reference picture. The last one is kept."""
        file, adapter = self._attached.image_encoder, self.dit.ip_adapter
        assert file and adapter
        if self._reference is None or self._reference[:2] != (file, image):
            place = (torch.device("cpu"), torch.float32) if self._low_vram else (self.dit.device, self.dit.dtype)
            self._reference = file, image, embed_reference(file.path, image, *place).to(self.dit.device)
        embedding, needed = self._reference[2], adapter.weights["ip_adapter_clip_len_trans_block.weight"].shape[1]
        if len(embedding) != needed:
            raise InputError(f"{file.path} gives {len(embedding)} numbers, and the IP-Adapter beside it needs {needed}")
        return embedding

    def _load(self, weights: Weights) -> Weights:
        return Checkpoint(self.dit.arch, weights).on(self.dit.device, self.dit.dtype)
