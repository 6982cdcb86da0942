# Written by `rwpeer compose`, and explained in rwpeer's docs/compose.md.
name: rwpeer-exponential20
x-container: &id001
  image: rwpeer:cpu
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ['no-new-privileges:true']
x-member: &id002
  <<: *id001
  restart: unless-stopped
  stop_grace_period: 20s
  depends_on:
    setup: {condition: service_completed_successfully}
x-peer: &id003
  <<: *id002
  command: [serve, /peer]
  healthcheck:
    test: [CMD, rwpeer, status, /peer]
    interval: 2m
    timeout: 30s
    retries: 3
services:
  setup:
    <<: *id001
    build: {context: .., dockerfile: docker/Dockerfile}
    command: set-up ${RWPEER_FLAGS:-}
    environment: {RWPEER_SETTINGS: '{"task": "cifar10", "topology": "exponential", "peers": 20}'}
    user: 0:0
    cap_add: [CHOWN, SETGID, SETUID]
    volumes: ['operator:/volumes/operator', 'peer-0:/volumes/peer-0', 'peer-1:/volumes/peer-1', 'peer-2:/volumes/peer-2',
      'peer-3:/volumes/peer-3', 'peer-4:/volumes/peer-4', 'peer-5:/volumes/peer-5', 'peer-6:/volumes/peer-6',
      'peer-7:/volumes/peer-7', 'peer-8:/volumes/peer-8', 'peer-9:/volumes/peer-9', 'peer-10:/volumes/peer-10',
      'peer-11:/volumes/peer-11', 'peer-12:/volumes/peer-12', 'peer-13:/volumes/peer-13', 'peer-14:/volumes/peer-14',
      'peer-15:/volumes/peer-15', 'peer-16:/volumes/peer-16', 'peer-17:/volumes/peer-17', 'peer-18:/volumes/peer-18',
      'peer-19:/volumes/peer-19', 'cache:/cache', './results/exponential20:/results']
  operator:
    <<: *id002
    command: dashboard /operator --listen 0.0.0.0:8600 --out /results
    ports: ['127.0.0.1:${RWPEER_PORT:-8600}:8600']
    healthcheck:
      test: [CMD, python, -c, 'from http.client import HTTPConnection as C; c = C(''127.0.0.1'', 8600);
          c.request(''GET'', ''/state.json''); exit(c.getresponse().status != 200)']
      interval: 2m
      timeout: 30s
      retries: 3
    volumes: ['operator:/operator', './results/exponential20:/results']
  peer-0:
    <<: *id003
    volumes: ['peer-0:/peer', 'cache:/cache']
  peer-1:
    <<: *id003
    volumes: ['peer-1:/peer', 'cache:/cache']
  peer-2:
    <<: *id003
    volumes: ['peer-2:/peer', 'cache:/cache']
  peer-3:
    <<: *id003
    volumes: ['peer-3:/peer', 'cache:/cache']
  peer-4:
    <<: *id003
    volumes: ['peer-4:/peer', 'cache:/cache']
  peer-5:
    <<: *id003
    volumes: ['peer-5:/peer', 'cache:/cache']
  peer-6:
    <<: *id003
    volumes: ['peer-6:/peer', 'cache:/cache']
  peer-7:
    <<: *id003
    volumes: ['peer-7:/peer', 'cache:/cache']
  peer-8:
    <<: *id003
    volumes: ['peer-8:/peer', 'cache:/cache']
  peer-9:
    <<: *id003
    volumes: ['peer-9:/peer', 'cache:/cache']
  peer-10:
    <<: *id003
    volumes: ['peer-10:/peer', 'cache:/cache']
  peer-11:
    <<: *id003
    volumes: ['peer-11:/peer', 'cache:/cache']
  peer-12:
    <<: *id003
    volumes: ['peer-12:/peer', 'cache:/cache']
  peer-13:
    <<: *id003
    volumes: ['peer-13:/peer', 'cache:/cache']
  peer-14:
    <<: *id003
    volumes: ['peer-14:/peer', 'cache:/cache']
  peer-15:
    <<: *id003
    volumes: ['peer-15:/peer', 'cache:/cache']
  peer-16:
    <<: *id003
    volumes: ['peer-16:/peer', 'cache:/cache']
  peer-17:
    <<: *id003
    volumes: ['peer-17:/peer', 'cache:/cache']
  peer-18:
    <<: *id003
    volumes: ['peer-18:/peer', 'cache:/cache']
  peer-19:
    <<: *id003
    volumes: ['peer-19:/peer', 'cache:/cache']
volumes:
  cache: {}
  operator: {}
  peer-0: {}
  peer-1: {}
  peer-2: {}
  peer-3: {}
  peer-4: {}
  peer-5: {}
  peer-6: {}
  peer-7: {}
  peer-8: {}
  peer-9: {}
  peer-10: {}
  peer-11: {}
  peer-12: {}
  peer-13: {}
  peer-14: {}
  peer-15: {}
  peer-16: {}
  peer-17: {}
  peer-18: {}
  peer-19: {}
