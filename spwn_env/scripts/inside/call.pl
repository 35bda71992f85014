# Usage: call.pl SOCKET [NAME ARGUMENT…]
# Has the host run a command of that name, with our streams; see features/access/channel.py.
# With no name, it only waits until the channel works.
use strict;
use Socket;

my ($INPUT, $OUTPUT, $ERROR, $EXIT, $ARGUMENTS) = 0 .. 4;
my ($path, $name, @arguments) = @ARGV;
my $deadline = time + 20;
$SIG{PIPE} = 'IGNORE';
binmode $_ for \*STDIN, \*STDOUT, \*STDERR;
my $request = pack 'C N/a*', $ARGUMENTS, join "\0", readlink('/proc/self/cwd'), $name, @arguments;
my ($folder, $file) = $path =~ m{(.*)/(.*)};

# A command that waits has lasted, and that starts the supervisor.
while (time < $deadline) {
    socket(my $host, AF_UNIX, SOCK_STREAM, 0) or die "spwn-env: $!\n";
    if (chdir $folder and -O '.' and connect $host, pack_sockaddr_un($file)) {
        talk($host);
        defined $name and fail('The link to the user\'s machine was lost. Try again.');
    }
    select undef, undef, undef, 0.02;
}
fail(defined $name ? 'The user\'s machine does not answer.' : 'What [access] grants does not work yet.');

sub fail {
    print STDERR "spwn-env: $_[0]\n`spwn-env logs` there may say why.\n";
    exit 1;
}

# Returns only if the link ends.
sub talk {
    my ($host) = @_;
    my ($outgoing, $incoming, $wants_input) = ($request, '', 0);
    while (1) {
        my ($readable, $writable) = ('', '');
        vec($readable, fileno $host, 1) = 1;
        vec($readable, 0, 1) = 1 if $wants_input && !length $outgoing;
        vec($writable, fileno $host, 1) = 1 if length $outgoing;
        # An end whose link has gone silent still takes calls.
        my $count = select $readable, $writable, undef, defined $name ? undef : 3;
        $count or return;
        next if $count < 0;
        if (vec $writable, fileno $host, 1) {
            my $sent = send $host, $outgoing, Socket::MSG_DONTWAIT();
            substr($outgoing, 0, $sent // ($!{EAGAIN} ? 0 : length $outgoing), '');
        }
        if ($wants_input && vec $readable, 0, 1) {
            $wants_input = sysread STDIN, my $chunk, 1 << 16;
            $outgoing .= pack 'C N/a*', $INPUT, $wants_input ? $chunk : '';
        }
        vec $readable, fileno $host, 1 or next;
        sysread $host, $incoming, 1 << 18, length $incoming or return;
        while (length $incoming >= 5) {
            my ($kind, $size) = unpack 'CN', $incoming;
            last if length $incoming < 5 + $size;
            my $content = substr substr($incoming, 0, 5 + $size, ''), 5;
            exit $content if $kind == $EXIT;
            $wants_input = 1 if $kind == $INPUT;
            write_all($kind == $ERROR ? \*STDERR : \*STDOUT, $content);
        }
    }
}

sub write_all {
    my ($sink, $content) = @_;
    while (length $content) {
        my $count = syswrite $sink, $content;
        if    (defined $count) { substr($content, 0, $count, '') }
        elsif ($!{EAGAIN})     { select undef, undef, undef, 0.002 }
        else                   { exit 141 }
    }
}
