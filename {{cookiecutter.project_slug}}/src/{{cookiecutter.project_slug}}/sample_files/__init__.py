"""What the commands know of the files behind any dataset. It works without `data/`.

names.py        the file and the page that a path names, and its name below a root
listing.py      asks a dataset for its files, and leaves some of them out
copies.py       finds files with the same bytes
splits.py       holds out a share of the files
marks.py        recognises a run's training files after they have moved
run_rules.py    what a run and the image readers tell each other
"""
