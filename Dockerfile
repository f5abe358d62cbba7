# Any image with Python 3.11 or newer and its venv module will do as the base.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
# Where torch comes from. Left empty, it is the default package: on Linux, a CUDA build of several GB.
ARG TORCH_SOURCE="--torch-backend=cpu"
ENV VIRTUAL_ENV=/opt/gptserve UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 PATH=/opt/uv/bin:$PATH
WORKDIR /source
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/uv \
    && pip install --no-cache-dir --constraint constraints.txt uv \
    && python3 -m venv --without-pip $VIRTUAL_ENV \
    && uv pip install $TORCH_SOURCE --constraints constraints.txt --requirements pyproject.toml --extra peft \
    && cd $VIRTUAL_ENV/lib/python*/site-packages \
    && rm -rf torch/include torch/test
COPY . .
RUN uv pip install --no-deps .

FROM ${BASE}
# Triton compiles a launcher at run time, so the GPU image needs a C compiler.
ARG SYSTEM_PACKAGES=""
RUN if [ -n "$SYSTEM_PACKAGES" ]; then apt-get update \
    && apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES && rm -rf /var/lib/apt/lists/*; fi
# A new volume takes its folder's owner and mode, and gptserve uses its cache only if that is private.
RUN useradd --create-home --uid 1000 gptserve \
    && install --directory --owner gptserve /cache/huggingface /data/checkpoints \
    && install --directory --owner gptserve --mode 700 /cache/gptserve
COPY --from=build /opt/gptserve /opt/gptserve
COPY docker/as-checkpoints-owner /usr/local/bin/
RUN chmod 755 /usr/local/bin/as-checkpoints-owner
ENV PATH=/opt/gptserve/bin:$PATH XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/gptserve/triton
ENV GPTSERVE_HOST=0.0.0.0 GPTSERVE_PORT=8000
USER gptserve
WORKDIR /data
EXPOSE 8000
# The first start compiles kernels, and may download and convert a model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['GPTSERVE_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gptserve"]
CMD ["serve"]
