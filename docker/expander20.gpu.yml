# Written by `rwpeer compose`, and explained in rwpeer's docs/compose.md.
services:
  setup:
    image: rwpeer:cuda
    build:
      args: {TORCH: cu130}
  operator: {image: 'rwpeer:cuda'}
  peer-0: &id001
    image: rwpeer:cuda
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]
  peer-1: *id001
  peer-2: *id001
  peer-3: *id001
  peer-4: *id001
  peer-5: *id001
  peer-6: *id001
  peer-7: *id001
  peer-8: *id001
  peer-9: *id001
  peer-10: *id001
  peer-11: *id001
  peer-12: *id001
  peer-13: *id001
  peer-14: *id001
  peer-15: *id001
  peer-16: *id001
  peer-17: *id001
  peer-18: *id001
  peer-19: *id001
