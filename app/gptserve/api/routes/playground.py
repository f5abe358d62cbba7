"""`/`: the playground's page, and its static files."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

# A request only picks one of these by name, so it can reach no other file.
FILES = {path.name: path for path in (Path(__file__).parents[1] / "playground").iterdir()}
PATHS = ["/", *(f"/playground/{name}" for name in FILES)]
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


@router.get("/playground/{name}")
async def playground_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], media_type=MEDIA_TYPES[FILES[name].suffix], headers=HEADERS)


@router.get("/")
async def playground() -> Response:
    return await playground_file("index.html")
