"""One file for each pass, in a folder for each stage. `backend/pipeline.py` has their order."""
