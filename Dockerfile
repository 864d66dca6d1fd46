FROM python:3.11.13-slim-bookworm AS build
RUN python -m venv /opt/injflood
COPY . /source
RUN /opt/injflood/bin/pip install --no-cache-dir /source

FROM python:3.11.13-slim-bookworm
RUN useradd --uid 10001 --create-home injflood && install -d -o injflood -g injflood /runs
COPY --from=build /opt/injflood /opt/injflood
ENV PATH=/opt/injflood/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /runs
ENTRYPOINT ["injflood"]
CMD ["--help"]
