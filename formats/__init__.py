"""Other people's files in, plain records out; and the pictures that we draw.

Nothing here knows a model, a rank or a run. A reader is a function from a path to records. It raises UserError for
what it cannot read, and reports what it has inferred or left out to the logger `notes`.
"""
