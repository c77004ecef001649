"""Datasets. Any map-style dataset of `(input, target)` trains. These methods are optional:

baseline(input)                       a batch's prediction without a model, scored beside ours
preview(input, prediction, target)    batches of images, to be saved side by side
find_inputs, read_input               static; what `predict` reads
to_image or to_row                    static; what `predict` writes: images or a CSV
keep_split(split, val_share)          drops all but the "train" or "val" part, for `data.val_share`
list_images() and leave_out(images)   the paths that it reads; drops those that validation has too
check_files(is_training)              raises an InputError if the files look misread
summarize_files()                     a `summary.Summary` of the files, printed before training
"""
