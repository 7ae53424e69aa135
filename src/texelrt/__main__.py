from texelrt.cli import main

main()
