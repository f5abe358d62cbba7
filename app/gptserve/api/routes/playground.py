"""The pages for a browser: the playground at `/`, Swagger UI at `/docs`, and their static files."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

# A request only picks one of these by name, so it can reach no other file.
FILES = {path.name: path for path in (Path(__file__).parents[1] / "playground").iterdir()}
SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
PATHS = [
    "/",
    "/docs",
    *(f"/playground/{name}" for name in FILES),
    *(f"/docs/{name}" for name in SWAGGER_FILES),
]
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # The browser itself keeps the pages from contacting another host. Swagger UI's icons are data URLs.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


@router.get("/")
async def playground() -> Response:
    return _send(FILES["index.html"])


@router.get("/playground/{name}")
async def playground_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return _send(FILES[name])


@router.get("/docs")
async def docs() -> Response:
    return _send(FILES["docs.html"])


@router.get("/docs/{name}")
async def swagger_file(name: str) -> Response:
    """The package is looked up only now, so that it adds nothing to the server's start."""
    if name not in SWAGGER_FILES:
        raise HTTPException(404)
    return _send(Path(str(files("fastapi_offline") / "static" / name)))


def _send(path: Path) -> Response:
    return FileResponse(path, media_type=MEDIA_TYPES[path.suffix], headers=HEADERS)
