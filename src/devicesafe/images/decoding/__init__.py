"""Turns image files into arrays, once per machine. `../pictures.py` is the way in.

names.py      the file and the page that a path names, and its name below a root
formats.py    which files are images, and which reader each one needs
raster.py     what the readers return: a file's values as they are stored
pillow.py, tiff.py, gif.py, video.py    the readers
playback.py   gives a GIF's or a video's frames in any order
images.py     a raster as grey or RGB pixels
labels.py     a raster as one label per pixel, for masks
cache.py      keeps decoded arrays in memory-mapped files
budget.py     limits the cache's size, and expires its entries
"""
