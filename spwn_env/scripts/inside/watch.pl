# Usage: perl watch.pl STORE WORKTREE [FOLDER…]
# Runs at the session's end of a sync.
# For each line of input, prints a line once something has changed since the last one, in a synced
# folder of the worktree or in a FOLDER. One that ends in "/" counts with all that is below it.
# Where Linux's inotify cannot be had it just exits, and the caller polls.
use strict;

my ($store, $work, @others) = @ARGV;
my %calls = (x86_64 => [294, 254], aarch64 => [26, 27], riscv64 => [26, 27]);
chomp(my $system = `uname -sm`);
my ($machine) = $system =~ /^Linux (\S+)/ or exit;
my ($init, $add_watch) = @{ $calls{$machine} or exit };
length(pack 'p', 0) == 8 or exit;    # a 32-bit program has other numbers
my $NONBLOCK_CLOEXEC = 0x80800;
my $CHANGES          = 0xfce;        # modify, attrib, close after write, move, create, delete
my ($fd, %watched) = syscall($init, $NONBLOCK_CLOEXEC);
$fd >= 0 && open(my $events, '<&=', $fd) or exit;
$| = 1;

# Returns how many were not watched before: something may have happened there already.
sub watch {
    my $new = 0;
    for (@_) {
        my $id = syscall($add_watch, $fd, my $path = "$_", $CHANGES);
        exit if $id < 0 && $! == 28;    # the user has run out of watches
        $new++ if $id >= 0 && !$watched{$id}++;
    }
    return $new;
}

sub with_subfolders {
    my @found = @_;
    for (my $next = 0; $next < @found && @found < 1000; $next++) {
        opendir(my $folder, $found[$next]) or next;
        my @paths = map { "$found[$next]/$_" } grep { !/^\.\.?$/ } readdir $folder;
        push @found, grep { lstat && -d _ } @paths;
    }
    return @found;
}

sub git {
    local @ENV{qw(GIT_CONFIG_NOSYSTEM GIT_CONFIG_GLOBAL)} = (1, '/dev/null');
    open(my $listed, '-|', 'git', '-C', $work, "--git-dir=$store", '--work-tree=.', @_) or exit;
    local $/ = "\0";
    return map { chomp; "$work/$_" } <$listed>;
}

while (sysread(STDIN, my $request, 1)) {
    my @without_files = grep { m{/$} } git(qw(ls-files -z --others --directory --exclude-standard));
    my @folders = ($work, git(qw(ls-tree -z -r -d --name-only HEAD)), @others);
    if (!watch(@folders, with_subfolders(@without_files, grep { m{/$} } @others))) {
        my $ready = '';
        vec($ready, $_, 1) = 1 for 0, $fd;
        select($ready, undef, undef, undef);
    }
    1 while sysread($events, my $ignored, 65536);
    print "\n";
}
