"""Datasets. Any map-style dataset of `(input, target)` trains. These methods are optional:

baseline(input)                       a batch's prediction without a model, scored beside ours
preview(input, prediction, target)    batches of pictures, to be saved side by side
find_inputs, read_input, to_image     static; what `predict` reads and writes
"""
