"""Stand-ins for the C++ functions with which the model runner prepares a batch and records its outcome.

`requests` maps each row of the batch to its request's slot in the runner's tables, and row `i` has the tokens from
`starts[i]` up to `starts[i + 1]`.
"""

import itertools

import torch


def token_slices(starts):
    return [slice(start, end) for start, end in itertools.pairwise(starts.tolist())]


def rows(requests, starts):
    return zip(requests.tolist(), token_slices(starts), strict=False)


def positions_of(tokens, computed):
    return int(computed) + torch.arange(tokens.stop - tokens.start)


def gather_block_table_cpu(tables, output, requests, block_counts, padded_rows):
    for row, request in enumerate(requests.tolist()):
        output[row, : block_counts[request]] = tables[request, : block_counts[request]]


def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, enabled, padding):
    slots[:] = padding
    if not enabled:
        return
    for request, tokens in rows(requests, starts):
        blocks = tables[request][positions[tokens] // block_size]
        slots[tokens] = blocks * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, token_ids, prefill_lengths, computed):
    for request, tokens in rows(requests, starts):
        if computed[request] < prefill_lengths[request]:
            input_ids[tokens] = token_ids[request][positions_of(tokens, computed[request])]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    for request, tokens in rows(requests, starts):
        positions[tokens] = positions_of(tokens, computed[request])
    lengths[: len(requests)] = computed[requests] + starts.diff()
    lengths[len(requests) :] = 0


def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prefill_lengths, *drafts):
    last_tokens = starts[1:].long() - 1
    decoding = lengths > prefill_lengths[requests]
    input_ids[last_tokens[decoding]] = last_sampled.flatten()[requests[decoding]].to(input_ids.dtype)
    return last_tokens


def post_update_cpu(
    requests, computed, last_sampled, penalties, sampled, sampled_counts, rejected_counts, starts, token_ids, lengths
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        if starts is not None:
            computed[request] += starts[row + 1] - starts[row]
        computed[request] -= rejected_counts[row]
        if sampled_counts[row] > 0:
            last_sampled[request] = sampled[row, 0]
            token_ids[request, lengths[request]] = sampled[row, 0]
            lengths[request] += 1


def gumbel_sample_cpu(logits, *randomness):
    return logits.argmax(dim=-1)


def install():
    for op in (
        gather_block_table_cpu,
        compute_slot_mapping_cpu,
        prepare_prefill_inputs_cpu,
        prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu,
        post_update_cpu,
        gumbel_sample_cpu,
    ):
        setattr(torch.ops._C, op.__name__, op)
