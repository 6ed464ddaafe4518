"""`python -m meshcoord` is `meshrun`, as `python -m torch.distributed.run` is `torchrun`."""

from meshcoord_agent.cli import main

if __name__ == "__main__":
    main()
