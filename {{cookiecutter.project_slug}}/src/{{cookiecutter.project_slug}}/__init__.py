"""A PyTorch training project that gives the same result on any number of devices."""

from devicesafe.engine import Project

project = Project(__name__, objective=f"{__name__}.objective.Objective")
load_config, load_model, train = project.load_config, project.load_model, project.train
