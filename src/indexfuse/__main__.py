from indexfuse._cli import main

main()
