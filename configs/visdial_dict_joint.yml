# The hidden dictionary, step 3: stage 2 of a model, with the dictionary's score added. Give --weights MODEL DICTIONARY.
_base_: visdial_dense.yml
dictionary: added
