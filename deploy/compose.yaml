# Two sites on one machine. docs/deployment.md says how to fill ./sites.
name: fedexec

x-site: &site
  image: fedexec:0.3.0
  pull_policy: never  # Build it first: see the Dockerfile.
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  cpus: 2
  mem_limit: 8g

x-settings: &settings
  FEDEXEC_THREADS: "2"

services:
  north:
    <<: *site
    environment:
      <<: *settings
      FEDEXEC_NAME: north
    env_file: ./sites/north/worker.env
    ports: ["127.0.0.1:8471:8470"]
    networks: [north]
    volumes:
      - ./sites/north/data:/data:ro
      - ./sites/north/certs:/certs:ro
      - north-state:/state
  south:
    <<: *site
    environment:
      <<: *settings
      FEDEXEC_NAME: south
    env_file: ./sites/south/worker.env
    ports: ["127.0.0.1:8472:8470"]
    networks: [south]
    volumes:
      - ./sites/south/data:/data:ro
      - ./sites/south/certs:/certs:ro
      - south-state:/state

networks:
  north:
  south:

volumes:
  north-state:
  south-state:
