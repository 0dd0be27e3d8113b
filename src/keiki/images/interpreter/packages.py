"""Everything that the interpreter installs, dependencies included. docs/templates.md renews it."""

PINS = """
annotated-types==0.9.0 asttokens==3.0.2 bash-kernel==0.10.0 comm==0.2.3 contourpy==1.3.3
cycler==0.12.1 debugpy==1.8.23 e2b-charts==1.1.0 executing==2.3.0 filetype==1.2.0
fonttools==4.69.1 ipykernel==6.31.0 ipython==9.19.1 ipython-pygments-lexers==1.2.0 jedi==0.20.2
jupyter-client==8.10.0 jupyter-core==5.9.1 kiwisolver==1.5.1 matplotlib==3.10.9
matplotlib-inline==0.2.2 nest-asyncio==1.6.0 numpy==2.4.6 packaging==26.4 pandas==3.1.2
parso==0.8.8 pexpect==4.9.0 pillow==13.1.0 platformdirs==4.16.0 prompt-toolkit==3.0.53
psutil==7.2.2 ptyprocess==0.7.0 pure-eval==0.2.4 pydantic==2.14.4 pydantic-core==2.50.5
pygments==2.21.1 pyparsing==3.3.4 python-dateutil==4.0.0 pyzmq==27.3.0 stack-data==0.6.3
tornado==6.6.2 traitlets==5.16.1 typing-extensions==4.16.0 typing-inspection==0.4.5
tzdata==2026.6 wcwidth==0.9.7
"""
