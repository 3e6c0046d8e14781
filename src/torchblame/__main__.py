from torchblame.cli import main

main()
