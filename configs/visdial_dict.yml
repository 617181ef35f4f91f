# P2 by the hidden dictionary, step 1 of 3: it learns by itself, from the history and the options alone.
_base_: visdial.yml
dictionary: alone
epochs: 6
milestones: [4]
gamma: 0.2
dropout: 0.3
dropout_fc: 0.1
