"""Images with their masks.

dataset.py       `MaskDataset`
pairs.py         pairs each image with its mask, by name
name_lists.py    reads a text file that lists the images to use
reading.py       reads a mask as class numbers
class_map.py     gives each label in a mask file its class
summary.py       gives each class's share, and refuses masks that look misread
"""
