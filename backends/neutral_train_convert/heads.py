"""Gives a live block's loss heads the same treatment as those of a symbol file."""

import json

from neutral_train_convert.export import Export
from neutral_train_mxnet_entry.loss_heads import has_heads, without_heads


def take_heads_off(export: Export) -> None:
    for mode, text in export.graphs.items():
        if has_heads(graph := json.loads(text)):
            plain = without_heads(graph)
            export.graphs[mode] = json.dumps(plain.for_mode(mode == "train"), ensure_ascii=False)
            if mode == "train":
                export.logits = set(plain.logits)
                export.notes += plain.notes
