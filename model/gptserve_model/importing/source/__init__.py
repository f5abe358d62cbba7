"""Makes a model of a checkpoint and its author's own code: a class to build, or a function that loads it.

Many such files start training when they are imported, so a statement that trains or writes is never run.
That guards against accidents, not against hostile code: it is the user's own file.
"""
