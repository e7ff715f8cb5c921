package offload

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"

	"github.com/batchfit/batchfit/internal/stub"
)

// This file makes files and folders that outlast a loss of power.

// makeFolder creates a folder and its parents, if they are missing.
func makeFolder(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeFolder(parent); err != nil {
		return err
	}
	if err := os.Mkdir(dir, folderMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncFolder(os.Open(parent))
}

// syncFolder takes the results of opening a folder, and closes it.
func syncFolder(folder *os.File, err error) error {
	if err != nil {
		return err
	}
	defer folder.Close()
	if runtime.GOOS == "windows" { // it cannot, and NTFS journals names
		return nil
	}
	return folder.Sync()
}

// writeObject writes straight to the object's name, since no stub has that before this returns.
func writeObject(root *os.Root, object stub.Object, value *loan) (err error) {
	const tries = 5 // removeObject can take an empty folder away between the two steps
	topic := path.Dir(object.Path())
	for range tries {
		if err = root.MkdirAll(topic, folderMode); err == nil {
			err = writeFile(root, object.Path(), value)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	// Folders that were there are synced too: whoever made them may not have got that far.
	for _, folder := range []string{topic, object.Cluster, "."} {
		if err == nil {
			err = syncFolder(root.Open(folder))
		}
	}
	return err
}

// writeFile makes a new file, and removes it if it cannot finish.
func writeFile(root *os.Root, name string, value *loan) error {
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
	if err != nil {
		return err
	}
	if err = value.writeTo(file); err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err != nil && name != markerFile { // others may rely on the marker already
		_ = root.Remove(name)
	}
	return err
}

// removeObject also removes the folders that it leaves empty.
func removeObject(root *os.Root, object stub.Object) error {
	if err := root.Remove(object.Path()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, folder := range []string{path.Dir(object.Path()), object.Cluster} {
		if info, err := root.Lstat(folder); err == nil && info.IsDir() {
			_ = root.Remove(folder) // fails unless it is empty
		}
	}
	return nil
}
