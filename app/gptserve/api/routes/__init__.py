"""One module for each route. `app.py` lists their routers."""
