"""What the recorded graph says about the terms of a loss."""

import json

from mxnet import MXNetError, autograd, nd, sym

from neutral_train.errors import UsageError


def is_further_term(term: nd.NDArray, loss: nd.NDArray) -> bool:
    of_term, of_loss = recorded(term), recorded(loss)
    if of_term is None or of_loss is None:
        return of_loss is None
    graph = json.loads(sym.Group([of_loss, of_term]).tojson())
    last, own = (tuple(head[:2]) for head in graph["heads"])
    # Nodes are listed after their inputs, so those up to the loss's are the ones behind it.
    used = {tuple(each[:2]) for node in graph["nodes"][: last[0] + 1] for each in node["inputs"]}
    if own[0] == last[0] and own != last:
        raise UsageError(
            'A hybridized block gives "loss" and another term, and it cannot be told whether the '
            'loss holds that term already. Leave it out; or to add them up, name none "loss".'
        )
    return own not in used | {last}


def recorded(array: nd.NDArray) -> sym.Symbol | None:
    try:
        return autograd.get_symbol(array)
    except MXNetError:
        return None
