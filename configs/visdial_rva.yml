# Stage 1 with the paper's RvA, which takes one step on all ten rounds of a smaller batch.
_base_: visdial.yml
encoder: rva
batch_size: 16
