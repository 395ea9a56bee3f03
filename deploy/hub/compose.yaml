# A hub with its own TLS, as wss://HOST/. docs/hub.md says how to fill ./certs.
name: fedexec-hub

services:
  hub:
    image: fedexec:0.3.0
    pull_policy: never  # Build it first: see the Dockerfile.
    command: [hub, --host, 0.0.0.0]
    init: true
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["443:8480"]
    volumes:
      - ./certs:/certs:ro
