# Train on 16 videos of each base class; score base and novel classes apart. The papers average three runs.
_base_: vifi_few_shot.yml
labels: base_labels.csv
novel_labels: novel_labels.csv
epochs: 11
eval_every: 1
